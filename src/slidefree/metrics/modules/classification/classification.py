"""AUC and accuracy of each slide's class probabilities against its label, with intervals over `patients`."""

from typing import Any

import datasets
import evaluate
import numpy as np

from slidefree.metrics.classification import classification_scores

FEATURES = {"predictions": datasets.List(datasets.Value("float64")), "references": datasets.Value("int64")}


class Classification(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description=__doc__, citation="", features=datasets.Features(FEATURES))

    def _compute(self, predictions: list[Any], references: list[int], patients: list[str]) -> dict[str, Any]:
        return classification_scores(np.array(references), np.array(predictions), patients)
