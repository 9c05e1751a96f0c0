"""What reduced precision changes, with trained weights: features and classes of real tiles, and a stain's Dice."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from sklearn.linear_model import LogisticRegression

import slidefree
from benchmarks.common import least_cosine, parser, psnr
from benchmarks.volumes import nuclei_scores
from slidefree.inference.encoder import Encoder
from slidefree.inference.loading import default_device
from slidefree.inference.precision import resolve_precision
from slidefree.workflows.demo import MODELS

ENCODER, TILES = "facebook/dinov2-small", 96


def encoding(data: Path, precisions: list[str]) -> None:
    with (data / "lc25000-colon/labels.csv").open() as file:
        rows = np.random.default_rng(0).choice(list(csv.DictReader(file)), TILES, replace=False)
    tiles = torch.from_numpy(np.stack([PIL.Image.open(data / "lc25000-colon" / row["path"]) for row in rows]))
    colon, slides = {}, {}
    for precision in ("fp32", *precisions):
        encoder = Encoder(ENCODER, precision=precision)
        colon[precision] = encoder(encoder.processor.resize_tiles(tiles.permute(0, 3, 1, 2))).cpu().numpy()
        files = [data / "slides/cmu-1-small-region.svs", data / "slides/dapi.ndpi"]
        slides[precision] = [each.features for each in slidefree.embed(files, model=ENCODER, precision=precision)]
    probe = LogisticRegression(max_iter=2000).fit(colon["fp32"][::2], [row["label"] for row in rows[::2]])
    for precision in precisions:
        changed = (probe.predict(colon[precision][1::2]) != probe.predict(colon["fp32"][1::2])).sum()
        pairs = zip([colon[precision], *slides[precision]], [colon["fp32"], *slides["fp32"]], strict=True)
        cosines = ", ".join(f"{least_cosine(*pair):.4f}" for pair in pairs)
        print(
            f"embed, {precision}: least cosine {cosines} (colon, H&E, DAPI); {changed} of {TILES // 2} classes changed"
        )


def staining(work: Path, precisions: list[str]) -> None:
    volumes = sorted((slidefree.simulate(out=work, parts="volumes") / "volumes/bit").iterdir())
    model = MODELS / "stainer"
    exact, dice = (
        slidefree.stain(volumes[0], model=model, precision="fp32"),
        nuclei_scores(model, volumes, precision="fp32"),
    )
    for precision in precisions:
        change = nuclei_scores(model, volumes, precision=precision)["dice"] - dice["dice"]
        reduced = slidefree.stain(volumes[0], model=model, precision=precision)
        print(f"stain, {precision}: PSNR {psnr(reduced, exact):.1f} dB, Dice {change:+.3f}", flush=True)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--precisions", nargs="+", default=["auto", "int8"])
    options = arguments.parse_args()
    precisions = sorted({resolve_precision(name, default_device()) for name in options.precisions} - {"fp32"})
    encoding(options.shared / "data", precisions)
    with tempfile.TemporaryDirectory() as work:
        staining(Path(work), precisions)


if __name__ == "__main__":
    main()
