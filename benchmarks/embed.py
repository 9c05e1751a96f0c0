"""Embedding the real H&E slide, beside the plain baseline on the same tiles. Uses the GPU if there is one."""

import tempfile

import numpy as np
from transformers import AutoModel

import slidefree
from benchmarks.common import baseline, parser, report, run_cli, timed
from slidefree.inference.loading import default_device
from slidefree.inference.precision import resolve_precision


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", default="facebook/dinov2-small")
    arguments.add_argument("--slide", help="an OpenSlide file at about 0.5 µm; by default the one in data/slides")
    arguments.add_argument("--precisions", nargs="+", default=["fp32", "auto"])
    options = arguments.parse_args()
    plain, device = baseline(options.shared, "plain_embed"), default_device()
    slide = options.slide or str(options.shared / "data/slides/cmu-1-small-region.svs")

    found = slidefree.embed(slide, model=options.model)
    tiles = plain.Tiles(slide, [tuple(corner) for corner in found.coords.tolist()], found.tile_extent)
    reference, expected = timed(lambda: plain.embed(AutoModel.from_pretrained(options.model).to(device), tiles).numpy())
    report(f"baseline, {len(tiles)} tiles given", reference, reference)
    for precision in dict.fromkeys(resolve_precision(name, device) for name in options.precisions):
        seconds, ours = timed(lambda: slidefree.embed(slide, model=options.model, precision=precision))  # noqa: B023
        cosine = (
            (ours.features * expected).sum(1) / np.linalg.norm(ours.features, axis=1) / np.linalg.norm(expected, axis=1)
        )
        report(f"Python, {precision}, with tissue detection", seconds, reference, f"least cosine {cosine.min():.5f}")
    with tempfile.TemporaryDirectory() as out:
        report(
            "CLI, new process, so with imports",
            run_cli("embed", slide, "--model", options.model, "--out", out)[0],
            reference,
        )
    print(f"slidefree --help: {run_cli('--help')[0]:.2f} s")


if __name__ == "__main__":
    main()
