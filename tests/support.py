"""Tiny real models, and scenes with a known ground truth."""

import csv
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import h5py
import numpy as np
import tifffile
import torch
from scipy import ndimage


def tiny_encoder(seed=0, **fields):
    from slidefree import SimplerConfig, SimplerModel

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
    return SimplerModel(SimplerConfig(**sizes | {"initializer_range": 0.1} | fields)).eval()


def tiny_stainer(seed=0, **fields):
    """With open gates and unit gain: a fresh generator ignores its transformer, and gives nearly flat grey."""
    from slidefree import BitStainerConfig, BitStainerModel

    torch.manual_seed(seed)
    sizes = {"widths": (8, 8, 16, 16), "num_hidden_layers": 1, "num_attention_heads": 2, "tile_size": 64}
    model = BitStainerModel(BitStainerConfig(**sizes | fields)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("gate"):
                parameter.fill_(0.3)
            elif parameter.ndim > 1:
                parameter.normal_(0, 1.4 / parameter[0].numel() ** 0.5)
        model.style_prototype.normal_()
        model.fusion_weight.fill_(0.5)
    return model


def tiny_deep_stainer(folder, offsets=(-2, -1, 1, 2), focus_sign=1, **fields):
    """A compact one that looks at neighbouring slices, saved with its processor."""
    from slidefree import BitStainerImageProcessor
    from slidefree.models.stainer import CompactStainerConfig, CompactStainerModel

    torch.manual_seed(0)
    config = CompactStainerConfig(widths=(8, 8), dilations=(1,), context_slices=len(offsets), **fields)
    CompactStainerModel(config).save_pretrained(folder)
    BitStainerImageProcessor(background_sigma=6, context_offsets=offsets, focus_sign=focus_sign).save_pretrained(folder)
    return folder


def texture(shape, sigma=3.0, seed=0):
    """Smooth noise in [0, 1]."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma, axes=(-2, -1))
    return (field - field.min()) / np.ptp(field)


def disc(shape, radius=0.35):
    y, x = np.indices(shape)
    return np.hypot(y / shape[0] - 0.5, x / shape[1] - 0.5) < radius


def he_scene(shape=(600, 700), glass=(242, 242, 242), seed=0):
    """A pink and purple disc on glass, as uint8 RGB."""
    share = texture(shape, seed=seed)[..., None]
    stain = share * (0.95, 0.65, 0.8) + (1 - share) * (0.45, 0.25, 0.65)
    return np.rint(np.where(disc(shape)[..., None], stain, 1) * glass).astype(np.uint8)


def fluorescence_scene(shape=(600, 700), seed=0):
    """A glowing disc on a dim, noisy background, in [0, 1]."""
    noise = np.random.default_rng(seed).normal(0, 0.004, shape)
    return (0.03 + disc(shape) * (0.1 + 0.8 * texture(shape, seed=seed)) + noise).clip(0, 1)


def save_ome(path, pixels, axes, mpp=None, z_step=None, names=None, **options):
    metadata = {"axes": axes}
    if mpp:
        metadata |= {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
    if z_step:
        metadata["PhysicalSizeZ"] = z_step
    if names:
        metadata["Channel"] = {"Name": names}
    photometric = "rgb" if "S" in axes else "minisblack"
    tifffile.imwrite(path, pixels, ome=True, photometric=photometric, metadata=metadata, **options)
    return path


def cosines(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def psnr(a, b, peak=255):
    return 10 * np.log10(peak**2 / max(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2), 1e-12))


def run_python(code, *arguments, **environment):
    """Run code in a fresh process with no terminal, and return what it prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    kept = {name: value for name, value in (os.environ | environment).items() if value is not None}
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, env=kept)
    assert done.returncode == 0, done.stderr
    return done.stdout


def launch_two(*command):
    """On two CPU processes, as `accelerate launch` starts them. Returns what they print."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    two = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *two, *command], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_limited(name, arguments, options, max_bytes, errors):
    """`slidefree.<name>` in a child whose files cannot grow past `max_bytes`, as on a full disk."""
    import resource

    import slidefree

    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes or resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    try:
        getattr(slidefree, name)(*arguments, **options)
    except BaseException as error:
        errors.put(str(error) if isinstance(error, slidefree.InputError) else traceback.format_exc())
        sys.exit(1)


def save_bag(path, features, *, encoder="uni_v1", extent=512):
    """A feature file as TRIDENT writes it, with its numbers as floats."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=features).attrs.update(encoder=encoder, name=path.stem)
        coords = extent * np.column_stack(np.divmod(np.arange(len(features)), 8)[::-1])
        layout = {"patch_size": 256, "target_magnification": 20.0, "patch_size_level0": float(extent)}
        file.create_dataset("coords", data=coords).attrs.update(layout)
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def as_options(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
