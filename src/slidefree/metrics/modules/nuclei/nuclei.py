"""Dice, HD95, volume and F1 of (Z, Y, X) labels, whose slices are the rows, with their `spacing` in µm."""

from typing import Any

import datasets
import evaluate
import numpy as np

from slidefree.metrics.nuclei import nuclei_scores

PLANE = datasets.List(datasets.List(datasets.Value("int64")))


class Nuclei(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=__doc__, citation="", features=datasets.Features(predictions=PLANE, references=PLANE)
        )

    def _compute(
        self, predictions: list[Any], references: list[Any], spacing: list[float], iou: float = 0.5
    ) -> dict[str, Any]:
        return nuclei_scores(np.array(predictions), np.array(references), spacing, iou)
