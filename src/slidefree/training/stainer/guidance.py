"""Registered fluorescence as a target for the stain."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import ndimage, signal
from scipy.special import expit
from skimage.filters import threshold_otsu

from slidefree.imaging import Image, open_image
from slidefree.imaging.colorize import PERCENTILES, transmitted
from slidefree.imaging.nuclei.labels import looks_like_labels
from slidefree.imaging.resample import resized
from slidefree.intensity import apply_window, percentile_window
from slidefree.progress import note
from slidefree.sampling import spread
from slidefree.training.stainer.domains import Domain, stored_volumes
from slidefree.training.stainer.nuclear_crops import NearNuclei, Varied
from slidefree.training.stainer.pairs import TargetReader, paired

MAX_SHIFT, SMOOTHING, AXIAL_BLUR = 4.0, 0.5, 1.0  # µm.
GLASS = 0.95  # Pure white lies at the far end of the generator's sigmoid, where it stops learning.
LONE_TRUST = 0.1  # In the colour between nuclei, if no dye shows it. With none, single colours drift to that end.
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


def _inner(view: Image) -> range:
    outer = int(OUTER_SHARE * view.depth)
    return range(outer, view.depth - outer)


def _levels(view: Image, glow: Image) -> tuple[tuple[int, ...], Iterator[np.ndarray]]:
    """The dyes on the view's grid, smoothed and in [0, 1]: their shape, and their slices. NaN stays."""
    dyes, sigma, zs = resized(_dyes(glow), view.height, view.width), SMOOTHING / view.require_mpp(), _inner(view)

    def smooth(part: np.ndarray) -> np.ndarray:
        known = np.isfinite(part)
        sums, counts = (
            ndimage.gaussian_filter(np.float32(a), sigma, axes=(0, 1)) for a in (np.where(known, part, 0), known)
        )
        return np.where(known, sums / counts.clip(1e-6), np.nan)

    boxes = (smooth(dyes.read(*box, z=zs[z % len(zs)])) for z, *box in dyes.sample_boxes(128, 64))
    window = percentile_window(np.concatenate([box.reshape(-1, dyes.channels) for box in boxes]), PERCENTILES)
    planes = (smooth(dyes.plane(z)) for z in range(view.depth))
    shape = view.depth, view.height, view.width, dyes.channels
    return shape, (np.where(np.isnan(plane), np.nan, apply_window(plane, window)) for plane in planes)


def _target(view: Image, levels: np.ndarray, colours: np.ndarray) -> TargetReader:
    dyes, reach = open_image(levels, axes="ZYXC"), max(2, round(MAX_SHIFT / view.require_mpp()))
    axial, zs = round(AXIAL_BLUR / view.z_step) if view.z_step else 0, _inner(view)
    chosen, height, width = np.take(zs, spread(len(zs), 8)), min(view.height, 512), min(view.width, 512)
    box = (view.height - height) // 2, (view.width - width) // 2, height, width
    sample = np.nan_to_num(levels[chosen, ..., 0].astype(np.float32))
    threshold = threshold_otsu(sample[sample >= np.median(sample)])  # Between cytoplasm and nuclei, not empty space.
    # Slices on both sides of focus show edges that a slice in focus may lack.
    phase = np.stack([view.read(*box, z=z) for z in chosen], dtype=np.float32)
    phase = phase[..., 0] if view.channels == 1 else phase[..., 0] + np.diff(phase[..., 1:], axis=-1).sum(-1)
    down, right = misalignment(
        phase, sample[:, box[0] :, box[1] :][:, :height, :width], min(reach, min(height, width) // 4)
    )
    if down or right:
        note(f"{view.source}: its fluorescence lies {right:+} and {down:+} pixels off in x and y, and is moved back.")

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        place = rows.start + down, columns.start + right, rows.stop - rows.start, columns.stop - columns.start
        near = z, max(z - axial, 0), min(z + axial, view.depth - 1)
        raw = np.stack([dyes.read(*place, z=at, fill=np.nan) for at in near], dtype=np.float32)
        scaled, known = np.nan_to_num(raw), np.isfinite(raw[0, ..., 0])
        nuclear = expit(SHARPNESS * (scaled[..., 0] - threshold))
        cytoplasm = scaled[0, ..., -1] * (1 - nuclear[0]) * (dyes.channels == 2)
        # Near the threshold lies the haze around a nucleus, which says little. Nor is its end in depth sharp.
        trust = known * np.maximum(2 * nuclear.min(0) - 1, 1 - 2 * nuclear.max(0)).clip(0)
        stain = GLASS * transmitted(np.dstack([nuclear[0], cytoplasm]), colours)
        return np.dstack([stain, trust * (1 if dyes.channels == 2 else nuclear[0].clip(LONE_TRUST)), trust])

    return read


def guided_pairs(phase: Domain, colours: np.ndarray, key: object, *, alone: bool) -> Domain:
    """The volumes that have fluorescence. `alone`, they are all the pairs that there are."""
    guided = [
        (s, s.fluorescence, v) for s, v in zip(phase.stacks, phase.views, strict=True) if s.fluorescence is not None
    ]
    stored = stored_volumes("dyes", key, (_levels(view, glow) for _, glow, view in guided))
    return (Varied if alone else NearNuclei)(
        [replace(stack, boxes=[box for box in stack.boxes if box[0] in _inner(view)]) for stack, _, view in guided],
        [paired(view, _target(view, levels, colours)) for (_, _, view), levels in zip(guided, stored, strict=True)],
    )
