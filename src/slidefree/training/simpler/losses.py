"""The losses of the SIMPLER paper, numbered as there. All are computed in float32."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from slidefree.models.simpler.layout_simpler import region_targets


def teacher_targets(logits: Tensor, centre: Tensor, temperature: float) -> Tensor:
    """softmax((f'(v) - c) / T_t)."""
    return F.softmax((logits.float() - centre) / temperature, -1)


def dino_loss(student_logits: Tensor, targets: Tensor, *, temperature: float = 0.1) -> Tensor:
    """Eq. 1: the mean over teacher views i and student views j != i of CE(targets_i, softmax(student_j / T_s)).

    Args:
        student_logits: (V, N, K), the teacher's G views first.
        targets: (G, N, K) probabilities.
    """
    log_student = F.log_softmax(student_logits.float() / temperature, -1)
    views, shared = len(log_student), len(targets)
    # All pairs at once, as the product of two sums, less the pairs of a view with itself.
    total = (targets.sum(0) * log_student.sum(0)).sum() - (targets * log_student[:shared]).sum()
    return -total / (shared * (views - 1) * targets.shape[1])


def domain_loss(logits: Tensor) -> Tensor:
    """Eq. 2: the cross-entropy of (V, 2B, 2) logits, of which the first B in each view are H&E."""
    labels = torch.arange(2, device=logits.device).repeat_interleave(logits.shape[1] // 2)
    return F.cross_entropy(logits.float().flatten(0, 1), labels.repeat(len(logits)))


def nt_xent_loss(he: Tensor, sim: Tensor, *, temperature: float = 0.1) -> Tensor:
    """Eq. 3: -mean_a log(exp(cos(a, partner) / t) / sum_{z != a} exp(cos(a, z) / t)), over both (B, P) sides.

    The sum runs over both modalities, as in SimCLR and unlike CLIP.
    """
    z = F.normalize(torch.cat([he, sim]).float(), dim=-1)
    similarity = (z @ z.T / temperature).fill_diagonal_(-torch.inf)
    return F.cross_entropy(similarity, torch.arange(len(z), device=z.device).roll(len(he)))


def reconstruction_loss(reconstructions: Tensor, targets: Tensor) -> Tensor:
    """Eq. 4 on (2B, 3, S, S): each modality's mean squared error, added. A literal sum would swamp the other terms."""
    return 2 * F.mse_loss(reconstructions.float(), targets)


def standardized(embeddings: Tensor) -> Tensor:
    """Each feature of (..., D) with mean 0 and variance 1 over both modalities together.

    Contrasting raw embeddings collapses them: across a wide modality gap, making all alike lowers Eq. 3 fastest.
    """
    return F.batch_norm(embeddings.float().flatten(0, -2), None, None, training=True, eps=1e-8).view(embeddings.shape)


def drift_loss(tokens: Tensor, originals: Tensor, variance: Tensor) -> Tensor:
    """Ours: the squared error of (..., 1 + T, D) tokens, as a share of the (2,) variance of class and patch tokens."""
    errors = (tokens.float() - originals).square()
    return errors[..., 0, :].mean() / variance[0] + errors[..., 1:, :].mean() / variance[1]


def focus_loss(looks: Tensor) -> Tensor:
    """Ours: the mean KL divergence of (N, regions, 1 + T) log attention from each region's own patches."""
    wanted = region_targets(math.isqrt(looks.shape[1]), math.isqrt(looks.shape[2] - 1)).to(looks.device)
    return F.kl_div(looks, wanted.expand_as(looks), reduction="none").sum(-1).mean()
