"""Embedding a JPEG slide with a ViT-L/16 of random weights, beside the plain baseline. Uses the GPU if there is one."""

import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

import slidefree
from benchmarks.common import baseline, least_cosine, parser, report, report_tiles, run_cli, timed
from benchmarks.inputs import write_slide
from slidefree.imaging.slide_tiles import SlideTiles
from slidefree.imaging.tissue import detect_tissue
from slidefree.inference.encoder import Encoder
from slidefree.inference.loading import default_device
from slidefree.inference.precision import resolve_precision
from slidefree.parallel import core_count

TILE_FLOP, LOADED_SIDE = 123e9, 50 * 256
PLAIN_COLD = """
import sys, plain_embed, torch, transformers
torch.multiprocessing.set_start_method("fork")
model = transformers.AutoModel.from_pretrained(sys.argv[2]).to("cuda" if torch.cuda.is_available() else "cpu")
plain_embed.embed(model, plain_embed.Tiles(sys.argv[1], [(0, 0), (256, 0), (0, 256), (256, 256)]))
"""


def grid(side: int) -> list[tuple[int, int]]:
    return [(x, y) for y in range(0, side, 256) for x in range(0, side, 256)]


def loading(slide: Path, shared: Path, encoder: Encoder) -> None:
    """From the file to the network's input, on one core."""
    image, threads = slidefree.open_image(slide), torch.get_num_threads()
    tissue, corners = detect_tissue(image), grid(min(image.width, image.height) // 256 * 256)
    theirs = baseline(shared, "plain_embed").Tiles(str(slide), corners)
    ours = SlideTiles(slidefree.open_image(slide), tissue, np.array(corners), 256, 256)
    window, batches = ours.window(), np.array_split(ours.coords, len(corners) // 8)
    torch.set_num_threads(1)
    reference, _ = timed(lambda: [theirs[i].shape for i in range(len(theirs))])
    seconds, _ = timed(lambda: [encoder.processor.standardize(encoder.prepare(ours, window, b)).shape for b in batches])
    torch.set_num_threads(threads)
    report(
        f"tiles of {slide.name} on one core: baseline", reference, reference, f"{len(corners) / reference:.0f} a second"
    )
    report("the same: slidefree", seconds, reference, f"{len(corners) / seconds:.0f} a second")


def speed(work: Path, shared: Path, count: int, precisions: list[str], peers: Path | None) -> None:
    plain, device, side = baseline(shared, "plain_embed"), default_device(), 256 * math.isqrt(count)
    slide, model = write_slide(work / "slide.tif", side), work / "model"
    tiles, workers = plain.Tiles(str(slide), grid(side)), min(core_count(), 16)

    def line(name: str, seconds: float, remark: str = "", precision: str = "fp32") -> None:
        report_tiles(name, len(tiles), seconds, reference, TILE_FLOP, precision, remark)

    reference, expected = timed(
        lambda: plain.embed(AutoModel.from_pretrained(model).to(device), tiles, workers=workers)
    )
    line(f"baseline, which is AutoModel, {len(tiles)} tiles", reference)
    if peers:
        script = Path(__file__).with_name("peers.py")
        line(
            "LazySlide, without its imports", float(subprocess.check_output([peers, script, slide, model]).split()[-1])
        )
    for precision in dict.fromkeys(resolve_precision(name, device) for name in precisions):
        seconds, ours = timed(lambda p=precision: slidefree.embed(slide, model=model, precision=p, min_tissue=0))
        line(
            f"Python, {precision}",
            seconds,
            f"least cosine {least_cosine(ours.features, expected.numpy()):.5f}",
            precision,
        )


def cold_small(work: Path, shared: Path) -> None:
    slide = write_slide(work / "small.tif", 512)
    command = [sys.executable, "-B", "-c", PLAIN_COLD, slide, work / "model"]
    reference, _ = timed(lambda: subprocess.run(command, check=True, cwd=shared / "baselines", capture_output=True))
    report("four tiles, cold: baseline", reference, reference)
    seconds, _ = run_cli("embed", slide, "--model", work / "model", "--out", work / "out", "--min-tissue", 0)
    report("four tiles, cold: CLI", seconds, reference)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tiles", type=int, default=36)
    arguments.add_argument("--precisions", nargs="+", default=["fp32", "auto"])
    arguments.add_argument("--peers", type=Path, help="the python of an environment that has LazySlide")
    options = arguments.parse_args()
    torch.multiprocessing.set_start_method("fork")  # By default each of the baseline's workers imports torch anew.
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        (model := slidefree.SimplerModel(slidefree.SimplerConfig()).eval()).save_pretrained(work / "model")
        real = options.shared / "data/slides/cmu-1-small-region.svs"
        for slide in (write_slide(work / "large.tif", LOADED_SIDE), *[real] * real.exists()):
            loading(slide, options.shared, Encoder(model, precision="fp32"))
        del model
        speed(work, options.shared, options.tiles, options.precisions, options.peers)
        cold_small(work, options.shared)


if __name__ == "__main__":
    main()
