"""Antialiased resampling, streamed. The filter is Pillow's bilinear: a triangle that widens when shrinking."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy import sparse

from slidefree.imaging.image import Image, Level

BAND_VALUES = 1 << 23  # Values converted to float at a time.
SAME_SCALE = 0.01  # Pixel sizes that differ by less are treated as equal: resampling would only blur.


def axis_weights(source: int, target: int, wanted: slice) -> tuple[slice, sparse.csr_array]:
    """For `wanted` pixels of an axis resized from `source` to `target`: the source span and the weights on it."""
    scale = source / target
    radius = max(scale, 1.0)
    centres = (np.arange(wanted.start, wanted.stop) + 0.5) * scale - 0.5
    taps = np.floor(centres - radius)[:, None].astype(np.int64) + np.arange(1, math.ceil(2 * radius) + 1)
    weights = np.maximum(1 - np.abs(taps - centres[:, None]) / radius, 0) * ((taps >= 0) & (taps < source))
    weights /= weights.sum(1, keepdims=True)
    used = weights > 0  # A stored zero would turn a neighbouring infinity into NaN.
    first, stop = int(taps[used].min()), int(taps[used].max()) + 1
    entries = weights[used].astype(np.float32), (used.nonzero()[0], taps[used] - first)
    return slice(first, stop), sparse.csr_array(entries, shape=(len(centres), stop - first))


def resample_bands(
    bands: Iterable[np.ndarray], down: sparse.csr_array, across: sparse.csr_array
) -> Iterator[np.ndarray]:
    """Apply two weight matrices to consecutive (h, W, C) bands, and yield float32 rows as they are finished."""
    first_tap, last_tap = down.indices[down.indptr[:-1]], down.indices[down.indptr[1:] - 1]
    carried = np.zeros((0, 1, 1), np.float32)  # Sums of the rows that straddle two bands.
    top = done = 0
    for band in bands:
        bottom = top + len(band)
        touched, finished = np.searchsorted(first_tap, bottom), np.searchsorted(last_tap, bottom)
        rows = down[done:touched, top:bottom] @ band.reshape(len(band), -1).astype(np.float32, copy=False)
        columns = rows.reshape(-1, *band.shape[1:]).swapaxes(0, 1).reshape(band.shape[1], -1)
        sums = (across @ columns).reshape(across.shape[0], -1, band.shape[2]).swapaxes(0, 1).copy()
        sums[: len(carried)] += carried
        if finished > done:
            yield sums[: finished - done]
        carried, top, done = sums[finished - done :], bottom, int(finished)


@lru_cache(maxsize=16)
def full_weights(source: int, target: int) -> sparse.csr_array:
    return axis_weights(source, target, slice(0, target))[1]


def resize_array(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """(h, w, C) pixels as (height, width, C) float32."""
    return next(resample_bands([pixels], full_weights(len(pixels), height), full_weights(pixels.shape[1], width)))


def pooled_to(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """(height, width, C) means over the area of each new pixel."""
    import cv2

    planes = np.atleast_3d(pixels)
    groups = np.split(planes, range(4, planes.shape[2], 4), 2)  # OpenCV takes four channels at most.
    return np.dstack([cv2.resize(group, (width, height), interpolation=cv2.INTER_AREA) for group in groups])


def resized(image: Image, height: int, width: int, *, fill: float | np.ndarray = 0) -> Image:
    """A lazy float32 view of the same field on another grid, read from the best pyramid level."""
    index = image.level_for(image.width / width)
    level = image.levels[index]

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        (ys, down), (xs, across) = axis_weights(level.height, height, rows), axis_weights(level.width, width, columns)
        span = xs.stop - xs.start
        step = max(1, BAND_VALUES // (span * image.channels))
        bands = (
            image.read(y, xs.start, min(step, ys.stop - y), span, z=z, level=index, fill=fill)
            for y in range(ys.start, ys.stop, step)
        )
        same = (level.height, level.width) == (height, width)
        return np.concatenate(list(bands if same else resample_bands(bands, down, across)), dtype=np.float32)

    mpp = None if image.mpp is None else image.mpp * image.width / width
    return replace(image, levels=(Level(height, width, read),), dtype=np.dtype(np.float32), alpha=False, mpp=mpp)


def shrunk(image: Image, factor: float, *, fill: float | np.ndarray = 0) -> Image:
    """`resized` so that a pixel spans `factor` level-0 pixels."""
    if abs(factor - 1) < SAME_SCALE:
        factor = 1
    return resized(image, max(1, round(image.height / factor)), max(1, round(image.width / factor)), fill=fill)


def to_dtype(pixels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast, with rounding and without wrapping around."""
    if dtype.kind in "iu" and pixels.dtype.kind == "f":
        pixels = np.rint(pixels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return pixels.astype(dtype, copy=False)


def resize_labels(labels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Each new pixel takes the label at its centre."""
    for axis, (old, new) in enumerate(zip(labels.shape, shape, strict=True)):
        labels = labels if old == new else labels.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return labels
