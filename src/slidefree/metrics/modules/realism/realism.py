"""Distances between as many stained as real images' features. They are FID and KID only on Inception's features."""

from typing import Any

import datasets
import evaluate
import numpy as np

from slidefree.metrics.realism import frechet_distance, kernel_distance

VECTOR = datasets.List(datasets.Value("float64"))


class Realism(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=__doc__, citation="", features=datasets.Features(predictions=VECTOR, references=VECTOR)
        )

    def _compute(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        sides = np.array(predictions), np.array(references)
        mean, deviation = kernel_distance(*sides)
        return {"frechet_distance": frechet_distance(*sides), "kernel_distance": mean, "kernel_distance_std": deviation}
