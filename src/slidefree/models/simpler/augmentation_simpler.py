"""Multi-crop augmentation of registered pairs, for whole batches at once.

The order is geometry, batch styles standardization, colour, blur. Images are (N, 3, H, W) in [0, 1].
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

GLOBAL_VIEWS = 2
BLUR_CHANCES = 1.0, 0.1, 0.5  # For the first global view, the second, and the local ones, as in DINO.
GEOMETRY, STYLE, COLOUR, BLUR = slice(0, 7), slice(7, 9), slice(9, 17), slice(17, 19)  # Of a view's random draws.
RGB_TO_YIQ = (0.299, 0.587, 0.114), (0.596, -0.274, -0.322), (0.211, -0.523, 0.312)


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The crops are DINOv2's and the H&E colour changes DINO's. The rest is ours; the paper gives none."""

    global_area: tuple[float, float] = (0.32, 1.0)
    local_crops: int = 8
    local_size: int = 96
    local_area: tuple[float, float] = (0.05, 0.32)
    style_window: tuple[float, float] = (0.02, 0.1)  # Side of the swapped frequencies, as a share. 0, 0 turns it off.
    jitter: float = 1.0  # Scales the colour, gain and gamma changes.
    blur_sigma: float = 2.0  # The largest, in pixels.
    noise: float = 0.03  # The largest standard deviation of fluorescence noise, at full brightness.
    sim_only: bool = False  # More slide-free tiles stand in for the H&E. For the paper's ablation.

    @property
    def draws_shape(self) -> tuple[int, int, int]:
        """Per pair: views, modalities and numbers."""
        return GLOBAL_VIEWS + self.local_crops, 2, BLUR.stop


class Views(NamedTuple):
    """Along the second axis come all H&E crops, then all slide-free ones in the same order."""

    global_views: Tensor  # (2, 2B, 3, S, S). The two crops of a pair show the same region.
    local_views: Tensor  # (L, 2B, 3, s, s)
    targets: Tensor  # (2B, 3, S, S): the first global view before any change of style, colour or sharpness.


def _between(draw: Tensor, low: float, high: float) -> Tensor:
    return low + draw * (high - low)


def _cubic_weights(start: Tensor, extent: Tensor, flip: Tensor, size: int, length: int) -> Tensor:
    """(N, size, length) antialiased bicubic weights that resample each [start, start + extent] to `size` pixels."""
    along = (torch.arange(size, device=start.device) + 0.5) / size
    centres = start[:, None] + extent[:, None] * torch.where(flip[:, None], 1 - along, along)
    pixels = torch.arange(length, device=start.device) + 0.5
    d = (pixels - centres[..., None]).abs_().div_((extent / size).clamp(min=1)[:, None, None]).clamp_(max=2)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)  # Keys, a = -1/2.
    return weights / weights.sum(-1, keepdim=True)


def resample(images: Tensor, size: int, area: tuple[float, float], draws: Tensor) -> Tensor:
    """A random box of each square image, resized, flipped and turned by quarters, as two matrix products."""
    share, aspect, top, left, flip_y, flip_x, transpose = draws.unbind(-1)
    length, side = images.shape[-1], _between(share, *area).sqrt()
    stretch = (4 / 3) ** (aspect - 0.5)
    height, width = (length * (side * factor).clamp(max=1) for factor in (1 / stretch, stretch))
    down = _cubic_weights(top * (length - height), height, flip_y < 0.5, size, length)
    across = _cubic_weights(left * (length - width), width, flip_x < 0.5, size, length)
    crops = down[:, None] @ (images.flatten(1, 2) @ across.mT).unflatten(1, (-1, length))
    return torch.where(transpose[:, None, None, None] < 0.5, crops.mT, crops)


def crop(images: Tensor, size: int, area: tuple[float, float], draws: Tensor) -> Tensor:
    return resample(images, size, area, draws).clamp_(0, 1)


def standardize_styles(images: Tensor, donor: int, window: float) -> Tensor:
    """Give all images the donor's low-frequency Fourier amplitudes, and leave them their phases. Not clamped.

    After Scalbert et al. (arXiv:2303.06088). Only the few frequencies inside the window are computed.
    """
    side = images.shape[-1]
    reach = min(math.floor(window * side / 2), (side - 1) // 2)
    angles = torch.outer(torch.arange(-reach, reach + 1), torch.arange(side)).to(images) * (-2 * math.pi / side)
    waves = torch.polar(torch.ones_like(angles), angles)
    spectrum = waves @ torch.complex(images @ waves.real.T, images @ waves.imag.T)
    change = waves.mH @ (torch.polar(spectrum[donor].abs().expand_as(spectrum), spectrum.angle()) - spectrum) / side**2
    return images + change.real @ waves.real + change.imag @ waves.imag


def jitter_he(images: Tensor, strength: float, draws: Tensor) -> Tensor:
    """Brightness, contrast, saturation and hue four times in five, and grey once in five, as one colour matrix."""
    amount = strength * (draws[:, 0] < 0.8)
    brightness, contrast, saturation, hue = (
        amount * (2 * draws[:, 1 + i] - 1) * most for i, most in enumerate((0.4, 0.4, 0.2, 0.1))
    )
    chroma, angle = (1 + saturation) * (draws[:, 5] >= 0.2 * strength), 2 * math.pi * hue
    one, zero, cos, sin = torch.ones_like(angle), torch.zeros_like(angle), chroma * angle.cos(), chroma * angle.sin()
    in_yiq = torch.stack([one, zero, zero, zero, cos, -sin, zero, sin, cos], -1).view(-1, 3, 3)
    yiq = images.new_tensor(RGB_TO_YIQ)
    matrix = yiq.inverse() @ in_yiq @ yiq * ((1 + brightness) * (1 + contrast))[:, None, None]
    offset = -contrast * (1 + brightness) * (images.mean((2, 3)) @ yiq[0])
    return torch.baddbmm(offset[:, None, None], matrix, images.flatten(2)).view_as(images).clamp_(0, 1)


def jitter_fluorescence(images: Tensor, strength: float, noise: float, grey: bool, draws: Tensor) -> Tensor:
    """Gain and gamma four times in five, then shot and read noise. Hue means nothing here, and order does.

    The channels of a `grey` modality change together, or training would show colours that no slide has.
    """
    amount = (strength * (draws[:, :1] < 0.8))[..., None, None]
    gain, gamma = (draws[:, first : first + (1 if grey else 3), None, None] for first in (1, 4))
    images = images.pow(1 + amount * _between(gamma, -0.3, 0.4)) * (1 + amount * _between(gain, -0.4, 0.4))
    if noise:
        grain = torch.randn_like(images[:, :1] if grey else images)
        images = images + grain * (images + 0.05).sqrt_() * (noise * draws[:, 7, None, None, None])
    return images.clamp_(0, 1)


def blur(images: Tensor, chance: float, largest: float, draws: Tensor) -> Tensor:
    chosen = (draws[:, 0] < chance).nonzero()[:, 0]
    if largest <= 0.1 or not len(chosen):
        return images
    pixels, sigma = torch.arange(images.shape[-1], device=images.device), _between(draws[chosen, 1], 0.1, largest)
    distance = (pixels - pixels[:, None]).abs() / sigma[:, None, None]
    # Cut off at four sigmas: the far tail would be denormal numbers, which slow a CPU a hundredfold.
    weights = torch.where(distance < 4, torch.exp(-0.5 * distance.clamp(max=4) ** 2), 0)
    weights = (weights / weights.sum(-1, keepdim=True))[:, None]
    return images.index_copy(0, chosen, weights @ images[chosen] @ weights.mT)


def make_views(he: Tensor, sim: Tensor, size: int, settings: Augmentation, draws: Tensor) -> Views:
    """Views in [0, 1] of (B, 3, H, H) pairs, from (B, views, 2, numbers) uniform draws."""
    views, targets, grey = [], [], bool((sim == sim[:, :1]).all())
    for view, own in enumerate(draws.unbind(1)):
        is_global, sides = view < GLOBAL_VIEWS, []
        shape = (size, settings.global_area) if is_global else (settings.local_size, settings.local_area)
        for side, tiles in enumerate((he, sim)):
            images = crop(tiles, *shape, own[:, 0 if is_global else side, GEOMETRY])
            if view == 0:
                targets.append(images)
            if settings.style_window[1]:  # Within a modality: a donor from the other would falsify the domain label.
                donor, window = own[0, side, STYLE].unbind()
                images = standardize_styles(
                    images, int(donor * len(he)), float(_between(window, *settings.style_window))
                ).clamp_(0, 1)
            if side == 0 and not settings.sim_only:
                images = jitter_he(images, settings.jitter, own[:, side, COLOUR])
            else:
                images = jitter_fluorescence(images, settings.jitter, settings.noise, grey, own[:, side, COLOUR])
            sides.append(blur(images, BLUR_CHANCES[min(view, GLOBAL_VIEWS)], settings.blur_sigma, own[:, side, BLUR]))
        views.append(torch.cat(sides))
    no_views = he.new_zeros(0, 2 * len(he), 3, settings.local_size, settings.local_size)
    local_views = torch.stack(views[GLOBAL_VIEWS:]) if settings.local_crops else no_views
    return Views(torch.stack(views[:GLOBAL_VIEWS]), local_views, torch.cat(targets))
