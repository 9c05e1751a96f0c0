"""The full-size stainer, file to file, beside the plain generator on the same tiles. Uses the GPU if there is one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch
from transformers import AutoModel

import slidefree
from benchmarks.common import baseline, parser, psnr, report, report_tiles, run_cli, timed
from benchmarks.inputs import write_stack
from slidefree.imaging.tiling import blend_axis
from slidefree.inference.loading import default_device
from slidefree.inference.precision import resolve_precision

HEIGHT, WIDTH, TILE_FLOP = 1302, 1866, 298e9
PLAIN_COLD = """
import sys, tifffile, torch, plain_stainer
x = torch.from_numpy(tifffile.imread(sys.argv[1]).astype("f4") / 4000).reshape(1, 1, 512, 512)
device = "cuda" if torch.cuda.is_available() else "cpu"
with torch.inference_mode():
    y = plain_stainer.generate(torch.load(sys.argv[2], device), torch.cat([x, 1 - x, x], 1).to(device))
tifffile.imwrite(sys.argv[3], (255 * y[0].permute(1, 2, 0)).byte().cpu().numpy())
"""


def cold_small(work: Path, shared: Path) -> None:
    image = write_stack(work / "small.ome.tif", (1, 512, 512))
    command = [sys.executable, "-B", "-c", PLAIN_COLD, image, work / "net_gen_ab.pth", work / "plain.tif"]
    reference, _ = timed(lambda: subprocess.run(command, check=True, cwd=shared / "baselines"))
    report("one tile, cold: baseline", reference, reference)
    seconds, _ = run_cli("stain", image, "--model", work / "model", "--out", work / "small-out.ome.tif")
    report("one tile, cold: CLI", seconds, reference)


def speed(work: Path, shared: Path, depth: int, precisions: list[str]) -> None:
    plain, device = baseline(shared, "plain_stainer"), default_device()
    weights, stack = plain.random_weights(), write_stack(work / "in.ome.tif", (depth, HEIGHT, WIDTH))
    torch.save(weights, work / "net_gen_ab.pth")
    model = slidefree.convert(work / "net_gen_ab.pth", out=work / "model", preprocessing="paper")
    weights = {name: tensor.to(device) for name, tensor in weights.items()}
    x = slidefree.BitStainerImageProcessor()(tifffile.imread(stack)).pixel_values.reshape(-1, 3, HEIGHT, WIDTH)
    rows, columns = (blend_axis(length, 512).starts for length in (HEIGHT, WIDTH))
    tiles = [x[z : z + 1, :, i : i + 512, j : j + 512] for z in range(depth) for i in rows for j in columns]
    some = tiles[: 64 if device.type == "cuda" else 6]

    def line(name: str, seconds: float, remark: str = "", precision: str = "fp32") -> None:
        report_tiles(name, len(tiles), seconds, reference, TILE_FLOP, precision, remark)

    with torch.inference_mode():
        eager, timings = AutoModel.from_pretrained(model).to(device), []
        for run in (lambda tile: plain.generate(weights, tile), lambda tile: eager(tile).images):
            run(tiles[0].to(device))
            timings.append(timed(lambda run=run: [run(tile.to(device)).cpu() for tile in some])[0])
    reference, seconds = np.multiply(timings, len(tiles) / len(some))
    line(f"baseline, network only, from {len(some)} of {len(tiles)} tiles", reference)
    line("AutoModel, fp32, likewise", seconds)
    command = "stain", stack, "--model", model, "--out", work / "cli.ome.tif", "--precision", "fp32"
    seconds, memory = run_cli(*command)
    line("CLI, fp32, new process, empty cache", seconds, f"{memory:.2f} GB")
    exact = tifffile.imread(work / "cli.ome.tif")
    for precision in dict.fromkeys(resolve_precision(name, device) for name in precisions):
        if precision != "fp32":  # Fills the cache, as the command did for fp32.
            slidefree.stain(tifffile.imread(stack, key=0)[:512, :2048], model=model, mpp=0.1625, precision=precision)
        out = work / f"{precision}.ome.tif"
        seconds, _ = timed(lambda: slidefree.stain(stack, model=model, out=out, precision=precision))  # noqa: B023
        line(f"Python, {precision}", seconds, f"PSNR {psnr(tifffile.imread(out), exact):.1f} dB", precision)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--depth", type=int, default=4)
    arguments.add_argument("--precisions", nargs="+", default=["fp32", "auto"])
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as work:
        os.environ["SLIDEFREE_CACHE"] = work
        speed(Path(work), options.shared, options.depth, options.precisions)
        cold_small(Path(work), options.shared)


if __name__ == "__main__":
    main()
