import numpy as np
import pytest
import scipy.stats
from sklearn import metrics

from slidefree.metrics.classification import classification_scores, paired_difference, patient_weights, weighted_scores


@pytest.mark.parametrize("classes", [2, 4])
def test_each_resample_scores_as_scikit_learn_does(classes):
    rng = np.random.default_rng(classes)
    labels, probabilities = np.arange(60) % classes, rng.dirichlet(np.ones(classes), 20)[rng.integers(20, size=60)]
    weights = patient_weights([str(i // 2) for i in range(60)], 0)[:5]

    scores = weighted_scores(labels, probabilities, weights)

    for row, counts in enumerate(weights.astype(int)):
        truth, given = labels.repeat(counts), probabilities.repeat(counts, 0)
        expected = {
            "auc": metrics.roc_auc_score(truth, given[:, 1] if classes == 2 else given, multi_class="ovr"),
            "accuracy": metrics.accuracy_score(truth, given.argmax(1)),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, given.argmax(1)),
        }
        assert {name: values[row] for name, values in scores.items()} == pytest.approx(expected)


def test_copies_of_a_patients_slide_do_not_narrow_the_interval():
    labels = np.arange(100) % 2
    probabilities = np.eye(2)[np.where(np.arange(100) < 70, labels, 1 - labels)]
    patients = np.arange(100).astype(str)

    once = classification_scores(labels, probabilities, patients)
    tenfold = classification_scores(labels.repeat(10), probabilities.repeat(10, 0), patients.repeat(10))

    assert tenfold["accuracy_interval"] == pytest.approx(once["accuracy_interval"])
    assert once["accuracy_interval"] == pytest.approx(scipy.stats.binom.ppf([0.025, 0.975], 100, 0.7) / 100, abs=0.015)
    assert once["confusion_matrix"] == [[35, 15], [15, 35]]


def test_a_perfect_score_on_few_patients_is_not_certain():
    labels = np.arange(15) % 2

    scores = classification_scores(labels, np.eye(2)[labels], list("abcdefghijklmno"))

    assert scores["accuracy_interval"] == pytest.approx(tuple(scipy.stats.binomtest(15, 15).proportion_ci()))


def test_a_paired_interval_finds_a_small_steady_gain():
    labels, patients = np.arange(80) % 2, np.arange(80).astype(str)
    noise = np.random.default_rng(0).normal(size=80)
    worse, better = (np.column_stack([-noise - gain * labels, noise + gain * labels]) for gain in (1.0, 1.2))

    low, high = paired_difference(labels, better, worse, patients)["auc_interval"]

    assert 0 < low < high < np.ptp(classification_scores(labels, worse, patients)["auc_interval"]) / 2
