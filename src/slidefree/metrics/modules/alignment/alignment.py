"""Cross-modal recall. Row i of the predictions, slide-free, and of the references, H&E, embeds the same place."""

from typing import Any

import datasets
import evaluate
import numpy as np

from slidefree.metrics.alignment import alignment_scores

VECTOR = datasets.List(datasets.Value("float64"))


class Alignment(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=__doc__, citation="", features=datasets.Features(predictions=VECTOR, references=VECTOR)
        )

    def _compute(self, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        return alignment_scores(np.array(references), np.array(predictions))
