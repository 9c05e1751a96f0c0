import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine
from scipy.special import log_softmax, softmax
from sklearn.metrics import log_loss, top_k_accuracy_score
from sklearn.metrics.pairwise import cosine_similarity

from slidefree import SimplerForPreTraining
from slidefree.metrics.alignment import alignment_scores
from slidefree.models.simpler.pretraining_simpler import reverse_gradient
from slidefree.training.simpler.losses import dino_loss, domain_loss, nt_xent_loss, reconstruction_loss, teacher_targets
from tests.support import tiny_encoder

RNG = np.random.default_rng(0)


def test_dino_is_the_mean_of_its_eighteen_cross_entropies():
    student, teacher, centre = RNG.normal(size=(10, 3, 7)), RNG.normal(size=(2, 3, 7)), RNG.normal(size=7)
    terms = [
        -(softmax((teacher[i] - centre) / 0.04, -1) * log_softmax(student[j] / 0.1, -1)).sum(-1).mean()
        for i in range(2)
        for j in range(10)
        if i != j
    ]

    loss = dino_loss(torch.tensor(student), teacher_targets(torch.tensor(teacher), torch.tensor(centre), 0.04))

    assert len(terms) == 18 and loss.item() == pytest.approx(np.mean(terms), rel=1e-5)


def test_the_domain_loss_is_the_log_loss_and_its_gradient_is_reversed():
    logits = RNG.normal(size=(2, 6, 2))
    x = torch.tensor(logits, requires_grad=True)

    plain, reversed_ = domain_loss(x), domain_loss(reverse_gradient(x, 0.3))

    assert (
        plain.item()
        == reversed_.item()
        == pytest.approx(log_loss([0, 0, 0, 1, 1, 1] * 2, softmax(logits, -1).reshape(-1, 2)))
    )
    torch.testing.assert_close(torch.autograd.grad(reversed_, x)[0], -0.3 * torch.autograd.grad(plain, x)[0])


def test_nt_xent_counts_negatives_of_both_modalities():
    z = RNG.normal(size=(10, 4))

    def term(a, b):
        weights = [math.exp((1 - cosine(z[a], other)) / 0.1) for other in z]
        return math.log(weights[b] / (sum(weights) - weights[a]))

    expected = -sum(term(i, i + 5) + term(i + 5, i) for i in range(5)) / 10
    assert nt_xent_loss(*torch.tensor(z).chunk(2)).item() == pytest.approx(expected, rel=1e-5)
    assert nt_xent_loss(torch.ones(24, 3), torch.ones(24, 3)).item() == pytest.approx(math.log(47))
    assert nt_xent_loss(torch.randn(1, 3), torch.randn(1, 3)).item() == 0


def test_each_modality_is_reconstructed_from_the_other():
    config = tiny_encoder(head_size=16, num_prototypes=8, decoder_width=16).config
    views, targets = torch.randn(2, 4, 3, 32, 32, requires_grad=True), torch.randn(4, 3, 32, 32)

    drawn = SimplerForPreTraining(config)(views).reconstructions

    errors = (drawn - targets).detach().numpy() ** 2
    assert reconstruction_loss(drawn, targets).item() == pytest.approx(errors[:2].mean() + errors[2:].mean(), rel=1e-5)
    for tile, partner in ((0, 2), (3, 1)):
        reach = torch.autograd.grad(drawn[tile].sum(), views, retain_graph=True)[0].abs().sum((2, 3, 4))
        assert reach.nonzero().tolist() == [[0, partner]]


def test_recall_matches_scikit_learn_and_the_probe_sees_a_planted_gap():
    he = RNG.normal(size=(1100, 8))
    sim = he + 0.5 * RNG.normal(size=he.shape)

    scores = alignment_scores(he, sim)

    for k in (1, 5):
        assert scores[f"recall_at_{k}"] == top_k_accuracy_score(np.arange(1100), cosine_similarity(sim, he), k=k)
    assert abs(scores["domain_accuracy"] - 0.5) < 0.03 and alignment_scores(he, sim + 3)["domain_accuracy"] > 0.99
    assert alignment_scores(np.ones((9, 4)), np.ones((9, 4)))["recall_at_5"] == 0
