"""How hard the simulator's benchmark preset is for simple methods."""

import csv
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import slidefree
from benchmarks.common import parser


def best_threshold_dice(values: np.ndarray, truth: np.ndarray) -> float:
    """The best Dice of any one threshold: above it, below it, or on the distance from the median."""
    best, values = 0.0, values.ravel().astype(float)
    for score in (values, -values, np.abs(values - np.median(values))):
        precision, recall, _ = precision_recall_curve(truth.ravel(), score)
        best = max(best, (2 * precision * recall / (precision + recall + 1e-12)).max())
    return best


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("work", type=Path, help="folder for the cohort and its features; a rerun reuses them")
    work = arguments.parse_args().work
    cohort = slidefree.simulate(out=work / "cohort", preset="benchmark")

    dices = [
        best_threshold_dice(
            slidefree.open_image(path).volume(), slidefree.open_image(cohort / "truth/nuclei" / path.name).volume() > 0
        )
        for path in sorted((cohort / "volumes/bit").iterdir())
    ]
    print(
        f"best threshold on BIT, Dice over {len(dices)} volumes: mean {np.mean(dices):.2f}, highest {max(dices):.2f}",
        flush=True,
    )

    with (cohort / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    tumour, patients = [row["label"] == "tumour" for row in rows], [row["patient"] for row in rows]
    slides = {kind: [cohort / f"slides/{kind}/{row['slide']}.ome.tif" for row in rows] for kind in ("sim", "he")}
    for kind, paths in slides.items():
        means = [slidefree.open_image(path).plane().mean() for path in paths]
        print(f"mean intensity of {kind}, AUC: {roc_auc_score(tumour, means):.2f}", flush=True)
    embedded = slidefree.embed(slides["sim"], model="facebook/dinov2-small", out=work / "features")
    features = [slide.features.mean(0) for slide in embedded]
    for strength in (0.01, 0.1, 1, 100):
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=strength, max_iter=5000))
        scores = cross_val_predict(
            probe, features, tumour, groups=patients, cv=StratifiedGroupKFold(5), method="decision_function"
        )
        print(f"linear probe on mean DINOv2 features of SIM, C = {strength}, AUC: {roc_auc_score(tumour, scores):.2f}")


if __name__ == "__main__":
    main()
