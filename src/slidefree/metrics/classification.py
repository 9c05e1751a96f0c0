"""Scores of a slide classifier, with intervals that count patients, not slides."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

RESAMPLES, TAILS = 2000, (2.5, 97.5)


def _auc(positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a positive outscores a negative, a tie counting half, under each row of weights."""
    levels = np.unique(scores, return_inverse=True)[1]
    at_level = sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)))
    positives, negatives = (weights * positive) @ at_level, (weights * ~positive) @ at_level
    beaten = negatives.cumsum(1) - negatives / 2
    return np.asarray((positives * beaten).sum(1) / (positives.sum(1) * negatives.sum(1)))


def weighted_scores(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Each score under every row of the (R, N) slide weights. With more than two classes, AUC is one against the rest,
    averaged. A class that a row lacks makes its AUC and balanced accuracy NaN."""
    right, classes = probabilities.argmax(1) == labels, np.unique(labels)
    with np.errstate(invalid="ignore"):
        recalls = [weights @ (right & (labels == c)) / (weights @ (labels == c)) for c in classes]
        # Two classes have one AUC, and the second's probability need not be the exact complement of the first's.
        aucs = [_auc(labels == c, probabilities[:, c], weights) for c in classes[probabilities.shape[1] == 2 :]]
    return {
        "auc": np.mean(aucs, 0) if aucs else np.full(len(weights), np.nan),
        "accuracy": weights @ right / weights.sum(1),
        "balanced_accuracy": np.mean(recalls, 0),
    }


def patient_weights(patients: Sequence[str], seed: int) -> np.ndarray:
    """(1 + RESAMPLES, N): ones, then how often each slide's patient is drawn in each bootstrap sample."""
    names, index = np.unique(patients, return_inverse=True)
    drawn = np.random.default_rng(seed).multinomial(len(names), np.full(len(names), 1 / len(names)), RESAMPLES)
    return np.vstack([np.ones(len(index)), drawn[:, index]])


def _summary(name: str, values: np.ndarray) -> dict[str, Any]:
    if np.isnan(values[0]):
        return {name: None, f"{name}_interval": None}
    return {name: float(values[0]), f"{name}_interval": np.nanpercentile(values[1:], TAILS).tolist()}


def classification_scores(
    labels: np.ndarray, probabilities: np.ndarray, patients: Sequence[str], *, seed: int = 0
) -> dict[str, Any]:
    """AUC, accuracy and balanced accuracy with 95% intervals, and the confusion matrix, whose rows are the truth."""
    result: dict[str, Any] = {}
    rarest = min(len(set(np.asarray(patients)[labels == c])) for c in np.unique(labels))
    for name, values in weighted_scores(labels, probabilities, patient_weights(patients, seed)).items():
        result |= _summary(name, values)
        if values[0] == 1:  # Every resample is perfect too, so the exact binomial bound stands in.
            result[f"{name}_interval"][0] = 0.025 ** (1 / (len(set(patients)) if name == "accuracy" else rarest))
    confusion = np.zeros((probabilities.shape[1],) * 2, int)
    np.add.at(confusion, (labels, probabilities.argmax(1)), 1)
    return result | {"confusion_matrix": confusion.tolist(), "slides": len(labels), "patients": len(set(patients))}


def paired_difference(
    labels: np.ndarray, probabilities: np.ndarray, reference: np.ndarray, patients: Sequence[str], *, seed: int = 0
) -> dict[str, Any]:
    """Each score less the reference's, with a 95% interval from the same resampled patients on both sides."""
    weights = patient_weights(patients, seed)
    ours, theirs = (weighted_scores(labels, each, weights) for each in (probabilities, reference))
    return {key: value for name in ours for key, value in _summary(name, ours[name] - theirs[name]).items()}
