"""Building and reading paired tiles, and deconvolution beside scikit-image."""

import os
import tempfile
from pathlib import Path

import numpy as np
from datasets import load_dataset
from skimage.restoration import richardson_lucy

import slidefree
from benchmarks.common import parser, report, timed
from benchmarks.inputs import simulated_pair
from slidefree.imaging.optics import widefield_psf
from slidefree.imaging.write import write_image
from slidefree.provenance import make_record


def tiles(work: Path, side: int) -> None:
    rng, images = np.random.default_rng(0), simulated_pair(side)[1]
    for name in ("he", "sim"):
        write_image(work / f"{name}.ome.tif", images[name], make_record("simulate"))
    (work / "pairs.csv").write_text("he,sim\nhe.ome.tif,sim.ome.tif\n")
    build = slidefree.dataset_pairs
    seconds, out = timed(lambda: build(work / "pairs.csv", out=work / "tiles"))
    ours, theirs = slidefree.TileDataset(out), load_dataset(str(out), cache_dir=work)["train"]
    print(
        f"building {len(ours)} pairs from registered {side} px slides, with checks: {len(ours) / seconds:.0f} a second"
    )
    order = rng.integers(len(ours), size=4000).tolist()
    seconds, _ = timed(lambda: [(row["he"].copy(), row["sim"].copy())[0].shape for row in map(ours.__getitem__, order)])
    print(f"random access through TileDataset: {len(order) / seconds:.0f} a second")
    seconds, _ = timed(lambda: [len(theirs[i]) for i in order])
    print(f"random access through load_dataset: {len(order) / seconds:.0f} a second", flush=True)


def deconvolution(shape: tuple[int, int, int]) -> None:
    volume = np.random.default_rng(0).poisson(200, shape).astype(np.float32)
    optics = {"na": 0.8, "wavelength": 0.46, "mpp": 0.325, "z_step": 1.0}
    psf = widefield_psf(depth=shape[0], **optics)
    reference, _ = timed(lambda: richardson_lucy(volume, psf, 20, clip=False))
    report(f"scikit-image, {shape}, PSF {psf.shape}", reference, reference)
    report("slidefree.deconvolve", timed(lambda: slidefree.deconvolve(volume, **optics))[0], reference)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--side", type=int, default=8192)
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as work:
        os.environ["SLIDEFREE_CACHE"] = work
        tiles(Path(work), options.side)
    for shape in ((24, 256, 256), (40, 511, 800)):
        deconvolution(shape)


if __name__ == "__main__":
    main()
