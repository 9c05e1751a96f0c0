"""3D nuclei from 2D masks whose numbers need not agree, after the idea of u-Segment3D (Zhou et al., 2025).

Each 2D mask gives a field that rises to its middle. The views' fields are fused and smoothed in 3D, and every voxel
climbs to a peak. We fuse the heights, not only their directions: a nucleus is widest at its equator, so even one view
shows the waist between two that are stacked.
"""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components

from slidefree.imaging.nuclei.basins import neighbours, peak_basins, without_specks

NECK = 0.85
SMOOTHING_PX = 1.0
FAIR_SHARE = 0.3  # Of a 2D mask. A nucleus with less of it only has a sliver.


def _depths(masks: np.ndarray, steps: Sequence[float]) -> np.ndarray:
    """How far inside its own mask each pixel of a plane lies, in µm."""
    inside = masks > 0
    for axis in (0, 1):
        a, b = neighbours(masks, axis)
        for side in neighbours(inside, axis):
            side &= (a == b) | (a == 0) | (b == 0)
    # A hole in a mask would dent its field, and cut the nucleus at that slice.
    count, gaps = cv2.connectedComponents(np.pad(~inside, 1, constant_values=True).view(np.uint8), connectivity=4)
    if count > 2:
        seams = gaps[1:-1, 1:-1][(masks > 0) & ~inside]
        inside |= ~np.isin(gaps[1:-1, 1:-1], [gaps[0, 0], *seams])
    if not inside.any() or inside.all():
        depth = inside * np.float32(min(steps))
    elif steps[0] == steps[1]:
        depth = cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) * steps[0]
    else:
        depth = ndimage.distance_transform_edt(inside, steps)
    return np.asarray(np.maximum(depth - min(steps) / 2, min(steps) / 2 * (masks > 0)), np.float32)


def _heed_masks(nuclei: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Join parts that share most of their 2D masks, and give each mask's slivers to its main nucleus."""
    inside, count = (nuclei > 0) & (masks > 0), int(nuclei.max()) + 1
    if count == 1 or not inside.any():
        return nuclei
    planes = np.nonzero(inside)[0]
    pieces = np.unique(planes * (int(masks.max()) + 1) + masks[inside].astype(np.int64), return_inverse=True)[1]
    own = nuclei[inside]
    table = sparse.csr_array((np.ones(len(own)), (pieces, own)), (pieces.max() + 1, count))
    fair = (table / table.sum(1)[:, None]).tocsr() >= FAIR_SHARE / 2
    # Row a, column b: the share of a's voxels that lie in masks of which b holds a part.
    company = (table.T @ fair) / table.sum(0).clip(1)[:, None]
    groups = connected_components(company.tocsr() > 0.7, directed=False)[1]
    own = groups[own]
    table = sparse.csr_array((np.ones(len(own)), (pieces, own)))
    sliver = table[pieces, own] < FAIR_SHARE * table.sum(1)[pieces]
    nuclei = groups[nuclei]
    nuclei[inside] = np.where(sliver, table.argmax(1)[pieces], own)
    return nuclei


def merge_views(views: Mapping[int, np.ndarray], spacing: Sequence[float], min_volume: float = 0) -> np.ndarray:
    """(Z, Y, X) int32 nuclei, numbered from 1.

    Args:
        views: (Z, Y, X) arrays of 2D labels, by the axis that they were sliced along: 0 for xy, 1 for xz, 2 for yz.
        spacing: µm along z, y and x.
        min_volume: In µm³. Smaller nuclei are dropped.
    """
    votes = sum((masks > 0).view(np.uint8) for masks in views.values())
    clumps, _ = ndimage.label(2 * votes > len(views) if len(views) > 2 else votes)
    sigma = SMOOTHING_PX * min(spacing) / np.asarray(spacing)

    def split(item: tuple[int, tuple[slice, ...]]) -> tuple[tuple[slice, ...], np.ndarray]:
        box = tuple(slice(max(part.start - 1, 0), part.stop + 1) for part in item[1])
        inside = clumps[box] == item[0]
        own, field = {axis: masks[box] * inside for axis, masks in views.items()}, np.zeros(inside.shape, np.float32)
        for axis, masks in own.items():
            for plane, heights in zip(np.moveaxis(masks, axis, 0), np.moveaxis(field, axis, 0), strict=True):
                heights += _depths(plane, [*spacing[:axis], *spacing[axis + 1 :]])
        nuclei = without_specks(peak_basins(ndimage.gaussian_filter(field, sigma), inside, NECK), 1)
        return box, _heed_masks(nuclei, own[0]) if len(views) == 1 and nuclei.max() > 1 else nuclei

    merged, count = np.zeros(clumps.shape, np.int32), 0
    for box, nuclei in map(split, enumerate(ndimage.find_objects(clumps), 1)):
        np.add(nuclei, count, out=merged[box], where=nuclei > 0, casting="unsafe")
        count += int(nuclei.max())
    return without_specks(merged, min_volume / np.prod(spacing))
