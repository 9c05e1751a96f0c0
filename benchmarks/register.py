"""Registration: on the real cores, or on a large simulated pair."""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import tifffile
from skimage.metrics import normalized_mutual_information

import slidefree
from benchmarks.common import parser, run_cli, timed
from benchmarks.distortion import distort, errors_px, tissue_points
from benchmarks.inputs import simulated_pair
from slidefree.data.simulator import slides
from slidefree.imaging.transform import Transform
from slidefree.imaging.write import write_image
from slidefree.provenance import make_record


def registered(fixed: Path, moving: Path | np.ndarray) -> tuple[float, Transform, np.ndarray]:
    with tempfile.TemporaryDirectory() as out:
        seconds, result = timed(lambda: slidefree.register(fixed, moving, out=out, mpp=2))
        return seconds, Transform.from_json(result), tifffile.imread(f"{out}/registered.ome.tif")


def fit(shg: np.ndarray, he: np.ndarray, points: np.ndarray) -> float:
    """Mutual information on the tissue, which the registration does not optimise. Higher is better."""
    return (
        float(normalized_mutual_information(np.log1p(shg[*points.T[::-1]] * 1.0), he[*points.T[::-1], 1], bins=16)) - 1
    )


def cores(folder: Path, seed: int) -> None:
    print("core          error px  seconds   mutual information x 1000: published, ours")
    everywhere = []
    for number in range(1, 13):
        shg, he = folder / f"aligned/{number:02}_shg.tif", tifffile.imread(folder / f"aligned/{number:02}_he.tif")
        moving, origins = distort(he, seed + number)
        seconds, found, ours = registered(shg, moving)
        everywhere.append(errors_px(found, moving, origins))
        fits = (1000 * fit(tifffile.imread(shg), image, tissue_points(he)) for image in (he, ours))
        print(
            f"aligned {number:02}   {np.median(everywhere[-1]):8.2f} {seconds:8.1f}  ",
            *map(round, fits),
            flush=True,
        )
    print(f"median over all twelve: {np.median(np.concatenate(everywhere)):.2f} px")
    for number in (1, 2, 3):
        stem = f"{folder}/unaligned/{number:02}"
        he, published = tifffile.imread(f"{stem}_he.tif"), tifffile.imread(f"{stem}_he_registered.tif")
        seconds, found, _ = registered(Path(f"{stem}_shg.tif"), he)
        # The published transform, recovered from the two H&E images by SIFT.
        (a, of_a), (b, of_b) = (cv2.SIFT_create().detectAndCompute(image, None) for image in (published, he))
        matches = cv2.BFMatcher(crossCheck=True).match(of_a, of_b)
        affine, _ = cv2.estimateAffine2D(
            np.array([a[m.queryIdx].pt for m in matches]), np.array([b[m.trainIdx].pt for m in matches])
        )
        points = tissue_points(published)
        error = np.linalg.norm(found.inverse(points @ affine[:, :2].T + affine[:, 2] + 0.5) - points - 0.5, axis=1)
        print(f"unaligned {number:02} {np.median(error):8.2f} {seconds:8.1f}", flush=True)
    refused = 0
    for number in range(1, 13):
        try:
            registered(folder / f"aligned/{number:02}_shg.tif", folder / f"aligned/{(number + 4) % 12 + 1:02}_he.tif")
        except slidefree.InputError:
            refused += 1
    print(f"unrelated cores refused: {refused} of 12")


def large(work: Path, side: int) -> None:
    (specimen, images, truth), rng = simulated_pair(side), np.random.default_rng(0)
    for name, image in (("sim", images["sim"]), ("he", images["remounted"])):
        if not (work / f"{name}{side}.ome.tif").exists():
            write_image(work / f"{name}{side}.ome.tif", image, make_record("simulate"), description=name)
    with tempfile.TemporaryDirectory(dir=work) as out:
        seconds, peak = run_cli("register", work / f"sim{side}.ome.tif", work / f"he{side}.ome.tif", "--out", out)
        result = json.loads(Path(out, "transform.json").read_bytes())
    points = rng.uniform(0, side, (4000, 2))
    points = points[specimen.regions.inside(*(points.T * slides.MPP))]
    median, worst = np.percentile(np.linalg.norm(truth(Transform.from_json(result)(points)) - points, axis=1), (50, 99))
    print(
        f"{side} px a side: {seconds:.0f} s, {peak:.2f} GB; "
        f"error {median:.2f} px, 99th percentile {worst:.2f} px; "
        f"estimated {result['error_um'] / slides.MPP:.2f} px"
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--large", type=Path, metavar="WORK", help="time a simulated pair, which is kept in WORK")
    arguments.add_argument("--side", type=int, default=20_000)
    arguments.add_argument("--seed", type=int, default=1000)
    options = arguments.parse_args()
    if options.large:
        large(options.large, options.side)
    else:
        cores(options.shared / "data/shg-he-cores", options.seed)


if __name__ == "__main__":
    main()
