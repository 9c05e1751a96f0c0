"""The losses of the BIT paper, numbered as there. All are computed in float32."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from skimage.color import hed_from_rgb
from torch import Tensor

DARKEST, NUCLEAR_WEIGHT = 0.05, 0.3


def least_squares_loss(scores: Tensor, target: float) -> Tensor:
    return (scores.float() - target).square().mean()


def gradient_penalty(score: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """mean_n |dS / dx_n|^2, where S adds up each image's mean score."""
    images = images.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(score(images).float().flatten(1).mean(1).sum(), images, create_graph=True)
    return gradient.square().flatten(1).sum(1).mean()


def content_loss(features: Sequence[Tensor], targets: Sequence[Tensor], channels: int) -> Tensor:
    """Eqs. 1 and 2: the L1 between (N, C, h, w) maps on a new draw of channels each, averaged over the scales."""
    terms = []
    for own, target in zip(features, targets, strict=True):
        chosen = torch.randperm(own.shape[1])[:channels].to(own.device)
        terms.append(F.l1_loss(own.index_select(1, chosen).float(), target.detach().index_select(1, chosen).float()))
    return torch.stack(terms).mean()


def style_loss(fake: Tensor, real: Tensor) -> Tensor:
    """Eq. 4 on (N, D) style vectors: the squared gaps between their means and their population deviations."""
    ours, theirs = (torch.stack(torch.std_mean(style.float(), -1, correction=0)) for style in (fake, real.detach()))
    return (ours - theirs).square().sum(0).mean()


def polarity_loss(inputs: Tensor, stain: Tensor, *, flattened: bool) -> Tensor:
    """Ours: one minus the correlation, over a batch's 4 x 4 blocks, of what stands out with the stain's darkness.

    No other term tells dark nuclei on a pale ground from the reverse, since either can be cycled back. On a dark
    background it is brightness, levelled off so that dim nuclei count too. In `flattened` phase it is fine detail, as
    the strongest contrast is out of focus.
    """
    x = inputs[:, :1]
    salience = (
        (x - F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)).abs() if flattened else (x / (x.mean() + 1e-6)).tanh()
    )
    a, b = (F.avg_pool2d(each, 4).flatten() for each in (salience, 1 - stain.float().mean(1, keepdim=True)))
    return 1 - F.cosine_similarity(a - a.mean(), b - b.mean(), 0, eps=1e-3)


def guidance_loss(stain: Tensor, target: Tensor, rim_weight: float = 0) -> Tensor:
    """Ours: the errors in colour and in haematoxylin. The (N, 5, h, w) target is RGB and the trust in each.

    Squared, the second would smear doubtful nuclei and swell them. At the first power it would drop them.
    Too much of it just beside a nucleus counts more by `rim_weight`, as a soft edge is segmented too wide.
    """
    colours, trust_colour, trust_nuclei = target.split([3, 1, 1], 1)
    to_haematoxylin = torch.tensor(hed_from_rgb[:, :1, None], dtype=torch.float32, device=stain.device)
    ours, theirs = (-((rgb + DARKEST).log() * to_haematoxylin).sum(1, keepdim=True) for rgb in (stain.float(), colours))
    nuclear = trust_nuclei * (ours - theirs).abs().pow(1.3)
    if rim_weight:
        beside = (F.max_pool2d(theirs, 5, 1, 2) - theirs).clamp(max=1)
        nuclear = nuclear * (1 + rim_weight * beside * (ours > theirs))
    return (trust_colour * (stain - colours).square()).mean() + NUCLEAR_WEIGHT * nuclear.mean()


def masked(images: Tensor, size: int, share: float) -> Tensor:
    """With each cell of a grid of `size` pixels set to 0 by the chance `share`, in all channels."""
    count, _, height, width = images.shape
    kept = torch.rand(count, 1, -(-height // size), -(-width // size)).to(images.device) >= share
    return images * kept.repeat_interleave(size, 2).repeat_interleave(size, 3)[..., :height, :width]
