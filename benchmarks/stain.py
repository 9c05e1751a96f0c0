"""The full-size stainer, file to file, beside the plain generator on the same tiles. Uses the GPU if there is one."""

import os
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch
from scipy import ndimage
from transformers import AutoModel

import slidefree
from benchmarks.common import baseline, parser, report, run_cli, timed
from slidefree.imaging.tiling import blend_axis
from slidefree.inference.loading import default_device
from slidefree.inference.precision import resolve_precision

HEIGHT, WIDTH, MPP = 1302, 1866, 0.1625


def write_stack(path: Path, depth: int) -> Path:
    rng = np.random.default_rng(0)
    planes = (2000 + 2000 * ndimage.gaussian_filter(rng.normal(size=(HEIGHT, WIDTH)), 3) for _ in range(depth))
    metadata = {"axes": "ZYX", "PhysicalSizeX": MPP, "PhysicalSizeY": MPP, "PhysicalSizeZ": 0.5}
    shape = depth, HEIGHT, WIDTH
    tifffile.imwrite(
        path, map(np.uint16, planes), shape=shape, dtype=np.uint16, photometric="minisblack", metadata=metadata
    )
    return path


def speed(work: Path, shared: Path, depth: int, precisions: list[str]) -> None:
    plain, device = baseline(shared, "plain_stainer"), default_device()
    weights, stack = plain.random_weights(), write_stack(work / "in.ome.tif", depth)
    torch.save(weights, work / "net_gen_ab.pth")
    model = slidefree.convert(work / "net_gen_ab.pth", out=work / "model", preprocessing="paper")
    weights = {name: tensor.to(device) for name, tensor in weights.items()}
    x = slidefree.BitStainerImageProcessor()(tifffile.imread(stack)).pixel_values
    rows, columns = (blend_axis(length, 512).starts for length in (HEIGHT, WIDTH))
    tiles = [x[z : z + 1, :, i : i + 512, j : j + 512] for z in range(depth) for i in rows for j in columns]

    with torch.inference_mode():
        plain.generate(weights, tiles[0].to(device))
        reference, _ = timed(lambda: [plain.generate(weights, tile.to(device)).cpu() for tile in tiles])
        report(f"baseline, fp32, network only, {len(tiles)} tiles", reference, reference)
        eager = AutoModel.from_pretrained(model).to(device)
        seconds, _ = timed(lambda: [eager(tile.to(device)).images.cpu() for tile in tiles[:4]])
        report("AutoModel, fp32, network only, from 4 tiles", seconds * len(tiles) / 4, reference)
    command = "stain", stack, "--model", model, "--out", work / "cli.ome.tif", "--precision", "fp32"
    seconds, peak = run_cli(*command)
    report("CLI, fp32, new process, empty cache", seconds, reference, f"{peak:.2f} GB")
    exact = tifffile.imread(work / "cli.ome.tif").astype(np.float32)
    for precision in dict.fromkeys(resolve_precision(name, device) for name in precisions):
        out = work / f"{precision}.ome.tif"
        seconds, _ = timed(lambda: slidefree.stain(stack, model=model, out=out, precision=precision))  # noqa: B023
        error = np.mean((tifffile.imread(out) - exact) ** 2)
        report(
            f"Python, {precision}", seconds, reference, f"PSNR {10 * np.log10(255**2 / error):.1f} dB" if error else ""
        )


def memory(work: Path) -> None:
    """With a narrow generator, so that the model hides nothing."""
    config = slidefree.BitStainerConfig(widths=(4, 4, 4, 8), num_hidden_layers=1, num_attention_heads=1)
    slidefree.BitStainerModel(config).save_pretrained(work / "small")
    for depth in (10, 100):
        stack = write_stack(work / f"{depth}.ome.tif", depth)
        seconds, peak = run_cli("stain", stack, "--model", work / "small", "--out", work / f"{depth}-out.ome.tif")
        print(f"{depth} slices, narrow generator: {peak:.2f} GB, {seconds:.0f} s", flush=True)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--depth", type=int, default=4)
    arguments.add_argument("--precisions", nargs="+", default=["fp32", "auto"])
    arguments.add_argument("--memory", action="store_true", help="compare peak memory for 10 and 100 slices instead")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as work:
        os.environ["SLIDEFREE_CACHE"] = work
        if options.memory:
            memory(Path(work))
        else:
            speed(Path(work), options.shared, options.depth, options.precisions)


if __name__ == "__main__":
    main()
