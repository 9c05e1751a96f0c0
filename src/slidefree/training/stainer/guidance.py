"""Registered fluorescence as a target for the stain."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage, signal
from scipy.special import expit
from skimage.filters import threshold_otsu

from slidefree.imaging import Image
from slidefree.imaging.colorize import PERCENTILES, transmitted
from slidefree.imaging.nuclei.labels import looks_like_labels
from slidefree.imaging.resample import resized
from slidefree.intensity import apply_window, percentile_window
from slidefree.progress import note
from slidefree.sampling import spread
from slidefree.training.stainer.domains import Domain
from slidefree.training.stainer.pairs import TargetReader, paired

MAX_SHIFT, SMOOTHING = 4.0, 0.5  # µm.
SHARPNESS = 16  # Of the step from haze to nucleus, over the channel's window.
OUTER_SHARE = 1 / 6  # Of a stack's slices, at each end. They hold the haze of tissue that no deconvolution has seen.


def misalignment(phase: np.ndarray, nuclear: np.ndarray, reach: int) -> tuple[int, int]:
    """The (y, x) by which (N, h, w) nuclei lie off their phase slices. Edges match, whatever the contrast's sign."""
    edges = [ndimage.gaussian_gradient_magnitude(each, 1, axes=(1, 2)) for each in (phase, nuclear)]
    ours, theirs = (edge - ndimage.gaussian_filter(edge, 4, axes=(1, 2)) for edge in edges)
    inner = ours[:, reach:-reach, reach:-reach]
    match = signal.correlate(theirs, inner, "valid", "fft")[0]
    y, x = np.unravel_index(match.argmax(), match.shape)
    # A peak on the border, or a faint one, is no match.
    clear = (
        match[y, x] > 0.1 * np.linalg.norm(inner) * np.linalg.norm(theirs) and 0 < min(y, x) <= max(y, x) < 2 * reach
    )
    return (int(y) - reach, int(x) - reach) if clear else (0, 0)


def _dyes(glow: Image) -> Image:
    """The nuclear channel, and the cytoplasm's if there is just one more."""
    if looks_like_labels(glow.select_slice(glow.depth // 2)) and glow.plane(glow.depth // 2).any():
        return glow.map(lambda labels: (labels > 0).astype(np.float32))
    if glow.rgb:  # A picture of one dye, in whatever colour.
        return replace(glow.map(lambda pixels: pixels.max(-1, keepdims=True)), channel_names=("0",), rgb=False)
    return glow if glow.channels == 2 else glow.select_channels(0)


def _target(view: Image, glow: Image, zs: Sequence[int], colours: np.ndarray) -> TargetReader:
    dyes, sigma = resized(_dyes(glow), view.height, view.width), SMOOTHING / view.require_mpp()
    margin, reach = round(3 * sigma) + 1, max(2, round(MAX_SHIFT / view.require_mpp()))

    def smooth(z: int, y: int, x: int, height: int, width: int) -> np.ndarray:
        """Beyond the image it is NaN."""
        part = dyes.read(y - margin, x - margin, height + 2 * margin, width + 2 * margin, z=z, fill=np.nan)
        known = np.isfinite(part)
        sums, counts = (ndimage.gaussian_filter(a, sigma, axes=(0, 1)) for a in (np.where(known, part, 0), known * 1.0))
        return np.where(known, sums / counts.clip(1e-6), np.nan)[margin:-margin, margin:-margin]

    height, width = min(view.height, 512), min(view.width, 512)
    box, chosen = (
        ((view.height - height) // 2, (view.width - width) // 2, height, width),
        np.take(zs, spread(len(zs), 8)),
    )
    middle = np.stack([smooth(z, *box) for z in chosen])
    sample = [smooth(zs[z % len(zs)], *rest).reshape(-1, dyes.channels) for z, *rest in dyes.sample_boxes(128, 64)]
    window = percentile_window(values := np.concatenate(sample), PERCENTILES)
    levels = apply_window(values, window)[:, 0]
    threshold = threshold_otsu(levels[levels >= np.median(levels)])  # Between cytoplasm and nuclei, not empty space.
    # Slices on both sides of focus show edges that a slice in focus may lack.
    phase = np.stack([view.read(*box, z=z) for z in chosen], dtype=np.float32)
    phase = phase[..., 0] if view.channels == 1 else phase[..., 0] + np.diff(phase[..., 1:], axis=-1).sum(-1)
    down, right = misalignment(phase, apply_window(middle, window)[..., 0], min(reach, min(height, width) // 4))
    if down or right:
        note(f"{view.source}: its fluorescence lies {right:+} and {down:+} pixels off in x and y, and is moved back.")

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        raw = smooth(z, rows.start + down, columns.start + right, rows.stop - rows.start, columns.stop - columns.start)
        scaled, known = apply_window(raw, window), np.isfinite(raw[..., 0])
        nuclear = expit(SHARPNESS * (scaled[..., 0] - threshold))
        cytoplasm = scaled[..., -1] * (1 - nuclear) * (dyes.channels == 2)
        # Near the threshold lies the haze around a nucleus, which says little.
        trust = known * np.abs(2 * nuclear - 1)
        return np.dstack([transmitted(np.dstack([nuclear, cytoplasm]), colours), trust * (dyes.channels == 2), trust])

    return read


def guided_pairs(phase: Domain, colours: np.ndarray) -> Domain:
    """The volumes that have fluorescence."""
    stacks, views = [], []
    for stack, view in zip(phase.stacks, phase.views, strict=True):
        if stack.fluorescence is not None:
            outer = int(OUTER_SHARE * view.depth)
            zs = range(outer, view.depth - outer)
            stacks.append(replace(stack, boxes=[box for box in stack.boxes if box[0] in zs]))
            views.append(paired(view, _target(view, stack.fluorescence, zs, colours)))
    return Domain(stacks, views)
