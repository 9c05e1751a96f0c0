"""timm Vision Transformers, such as UNI, as SIMPLER encoders. timm itself is not needed."""

import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from slidefree.errors import InputError, reading
from slidefree.hub.checkpoints import Weights
from slidefree.inference.loading import quiet_transformers
from slidefree.models import SimplerConfig, SimplerImageProcessor, SimplerModel

MARKER = "patch_embed.proj.weight"
USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16, 1536: 24}  # timm's tiny to giant, by width.

# To the names that DINOv2 checkpoints have on disk, which stay fixed while those in memory do not.
RENAMES = [
    (r"^cls_token", "embeddings.cls_token"),
    (r"^pos_embed", "embeddings.position_embeddings"),
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^blocks", "encoder.layer"),
    (r"^norm\.", "layernorm."),
    (r"attn\.proj", "attention.output.dense"),
    (r"ls(\d)\.gamma", r"layer_scale\1.lambda1"),
]


def weights_in(folder: Path) -> Path | None:
    return next(
        (file for name in ("model.safetensors", "pytorch_model.bin") if (file := folder / name).is_file()), None
    )


def _settings(path: Path) -> dict[str, Any]:
    """The config.json that timm saves beside the weights, in its flat or its nested form."""
    file = path.with_name("config.json")
    with reading(file):
        stored = json.loads(file.read_bytes()) if file.is_file() else {}
        settings = {**stored.get("pretrained_cfg", {}), **stored, **stored.get("model_args", {})}
    if settings.get("global_pool", "token") != "token":
        raise InputError(f"{file}: pools by {settings['global_pool']!r}. Only class-token models can be converted.")
    return settings


def _dinov2_weights(weights: Weights, config: SimplerConfig) -> Weights:
    state = {"embeddings.mask_token": torch.zeros(1, config.hidden_size)}
    for block in range(config.num_hidden_layers):  # A ViT without LayerScale scales by one.
        state |= {f"encoder.layer.{block}.layer_scale{i}.lambda1": torch.ones(config.hidden_size) for i in (1, 2)}
    for key, value in weights.items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        if config.use_swiglu_ffn:
            key = key.replace("mlp.fc1", "mlp.weights_in").replace("mlp.fc2", "mlp.weights_out")
        if "attn.qkv" in key:
            for name, part in zip(("query", "key", "value"), value.chunk(3), strict=True):
                state[key.replace("attn.qkv", f"attention.attention.{name}")] = part.clone()
        elif not key.startswith(("head.", "mask_token")):
            state[key] = value
    return state


def convert_timm(path: Path, weights: Weights, *, heads: int | None) -> tuple[SimplerModel, SimplerImageProcessor]:
    settings = _settings(path)
    unsupported = InputError(
        f"{path}: this ViT has parts that a DINOv2 lacks, such as register tokens or extra norms. "
        "`embed` runs it unconverted: give its folder or Hub name as --model."
    )
    if "reg_token" in weights or not {"cls_token", "pos_embed", "norm.weight"} <= weights.keys():
        raise unsupported
    with reading(path):
        size, _, patch, _ = weights[MARKER].shape
        positions = weights["pos_embed"].shape[1]
        grid = math.isqrt(positions)
        if grid**2 == positions:  # The class token has no position of its own.
            weights = weights | {"pos_embed": torch.cat([torch.zeros(1, 1, size), weights["pos_embed"]], 1)}
        heads = heads or settings.get("num_heads") or USUAL_HEADS.get(size)
        if heads is None:
            raise InputError(f"{path}: the weights do not show the number of attention heads. Give --heads.")
        widened, hidden = len(weights["blocks.0.mlp.fc1.weight"]), weights["blocks.0.mlp.fc2.weight"].shape[1]
        swiglu = widened == 2 * hidden
        config = SimplerConfig(
            hidden_size=size,
            num_hidden_layers=sum(key.endswith("attn.qkv.weight") for key in weights),
            num_attention_heads=heads,
            mlp_ratio=round(hidden / size * (1.5 if swiglu else 1)),
            use_swiglu_ffn=swiglu,
            qkv_bias="blocks.0.attn.qkv.bias" in weights,
            patch_size=patch,
            image_size=grid * patch,
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, quiet_transformers():
        save_file(_dinov2_weights(weights, config), Path(folder) / "model.safetensors", {"format": "pt"})
        model, report = SimplerModel.from_pretrained(
            folder, config=config, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if any(report.values()):
        raise unsupported
    normalisation = {f"image_{name}": settings[name] for name in ("mean", "std") if name in settings}
    return model, SimplerImageProcessor(config.image_size, **normalisation)
