"""Splitting a mask where a field has separate peaks."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed


def neighbours(array: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The two sides of every face across `axis`."""
    before = (slice(None),) * axis
    return array[(*before, slice(None, -1))], array[(*before, slice(1, None))]


def _passes(labels: np.ndarray, field: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Each pair of touching basins and the height of the best pass between them, the highest first."""
    pairs, heights, count = [], [], int(labels.max()) + 1
    for axis in range(labels.ndim):
        (a, b), (left, right) = neighbours(labels, axis), neighbours(field, axis)
        touching = np.nonzero((a != b) & (a > 0) & (b > 0))
        a, b = a[touching].astype(np.int64), b[touching].astype(np.int64)
        pairs.append(np.minimum(a, b) * count + np.maximum(a, b))
        heights.append(np.minimum(left[touching], right[touching]))
    pair, height = np.concatenate(pairs), np.concatenate(heights)
    order = np.argsort(-height, kind="stable")
    best = order[np.sort(np.unique(pair[order], return_index=True)[1])]
    return zip((pair[best] // count).tolist(), (pair[best] % count).tolist(), height[best].tolist(), strict=True)


def peak_basins(field: np.ndarray, mask: np.ndarray, neck: float) -> np.ndarray:
    """Label each voxel of `mask` by the peak of the positive `field` that it climbs to.

    Two peaks are one if the pass between them reaches `neck` times the lower.
    """
    field = np.where(mask, field, -1)
    faces = ndimage.generate_binary_structure(field.ndim, 1)
    tops, count = ndimage.label(mask & (field == ndimage.maximum_filter(field, footprint=faces)))
    labels, peaks, owner = watershed(-field, tops, mask=mask), np.zeros(count + 1), list(range(count + 1))
    peaks[tops[tops > 0]] = field[tops > 0]

    def root(basin: int) -> int:
        while owner[basin] != basin:
            owner[basin] = owner[owner[basin]]
            basin = owner[basin]
        return basin

    for a, b, height in _passes(labels, field):
        lower, higher = sorted((root(a), root(b)), key=peaks.__getitem__)
        if height >= neck * peaks[lower]:
            owner[lower] = higher
    return np.array([root(basin) for basin in range(count + 1)], np.int32)[labels]


def without_specks(labels: np.ndarray, least: float) -> np.ndarray:
    """The objects of at least `least` voxels, numbered from 1 with no gaps."""
    kept = np.bincount(labels[labels > 0], minlength=1) >= max(least, 1)
    return np.asarray((kept.cumsum(dtype=np.int32) * kept)[labels])
