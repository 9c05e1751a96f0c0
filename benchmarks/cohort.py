"""SIMPLER on the simulator's benchmark cohort: the ablation table, and how well clusters find the tissue classes."""

from itertools import product
from pathlib import Path

import h5py
import numpy as np
from sklearn.metrics import adjusted_rand_score

import slidefree
from benchmarks.common import parser
from slidefree.reports.classification import with_interval

CLASS_STEP = 8  # Slide pixels per pixel of the class map.


def class_shares(cohort: Path, name: str, coords: np.ndarray, extent: int) -> np.ndarray:
    """(N, 4): how much of each tile is stroma, benign, tumour and inflammation. The rest is glass."""
    classes, side = slidefree.open_image(cohort / f"truth/classes/{name}.ome.tif").plane(), extent // CLASS_STEP
    counts = [
        np.bincount(classes[y : y + side, x : x + side].ravel(), minlength=5)[1:] for x, y in coords // CLASS_STEP
    ]
    return np.divide(counts, side**2)


def cluster_agreement(cohort: Path, features: Path, out: Path, prototypes: int, fill_edges: bool) -> str:
    slidefree.cluster(features, out=out, prototypes=prototypes, fill_edges=fill_edges)
    with h5py.File(out / "clusters.h5") as file:
        slides = file["fluorescence/slides"]
        with h5py.File(next(features.glob("*.h5"))) as first:
            extent = first["coords"].attrs["patch_size_level0"]
        found = np.concatenate([slide["clusters"] for slide in slides.values()])
        shares = np.concatenate(
            [class_shares(cohort, name, slide["coords"][:], extent) for name, slide in slides.items()]
        )
    truth, pure = shares.argmax(1), shares.max(1) >= 0.8
    return (
        f"{prototypes} clusters: ARI {adjusted_rand_score(truth, found):.2f} on all {len(truth)} tiles, and "
        f"{adjusted_rand_score(truth[pure], found[pure]):.2f} on the {pure.sum()} with 80% of one class"
    )


def report_clusters(work: Path) -> None:
    for (name, row), fill_edges, prototypes in product((("start", 1), ("trained", 6)), (True, False), (3, 4, 8)):
        features = work / f"ablation/features/{row}"
        result = cluster_agreement(work / "cohort", features, work / "clusters", prototypes, fill_edges)
        print(f"{name}, {fill_edges=}, {result}", flush=True)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("work", type=Path, help="folder for the cohort and the runs; a rerun resumes")
    arguments.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="changes to the recipe")
    options = arguments.parse_args()
    work, changes = options.work, dict(change.split("=") for change in options.set)
    cohort = slidefree.simulate(out=work / "cohort", preset="benchmark", parts="pairs,slides")
    tiles = slidefree.dataset_pairs(cohort / "pairs.csv", out=work / "tiles")
    given = {"data": tiles, "labels": cohort / "labels.csv", "out": work / "ablation", "recipe": "quick-classify"}
    for row in slidefree.ablate_simpler(cohort / "slides/sim", **given, **changes):
        scores = with_interval(row, "accuracy"), with_interval(row, "auc"), with_interval(row["difference"], "auc", "+")
        print("|", " | ".join((row["encoder"], *scores)), "|", flush=True)
    report_clusters(work)


if __name__ == "__main__":
    main()
