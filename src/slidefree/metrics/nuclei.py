"""How well two sets of nuclei agree. Labels are (Z, Y, X) or (Y, X) whole numbers, and 0 is background."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

OUTRIGHT = 0.1  # A nucleus with less of itself on the other side's nuclei is not just badly outlined.


def dice(a: np.ndarray, b: np.ndarray) -> float:
    """Of two boolean masks. Two empty ones agree."""
    total = np.count_nonzero(a) + np.count_nonzero(b)
    return 2 * int(np.count_nonzero(a & b)) / int(total) if total else 1.0


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels with a face on the background, or on the outside."""
    inner = np.zeros_like(mask)
    core = (slice(1, -1),) * mask.ndim
    inner[core] = mask[core]
    for axis in range(mask.ndim):
        for shifted in (slice(None, -2), slice(2, None)):
            inner[core] &= mask[(*core[:axis], shifted, *core[axis + 1 :])]
    return np.not_equal(mask, inner, out=inner)


def hausdorff_95(a: np.ndarray, b: np.ndarray, spacing: Sequence[float]) -> tuple[float, float]:
    """Of two boolean masks' surfaces: the larger directed 95th percentile, as MONAI has it, and MedPy's pooled one.

    With one mask empty both are infinite, and with both empty NaN.
    """
    if not (a.any() and b.any()):
        return (math.inf if a.any() or b.any() else math.nan,) * 2
    # Surfaces are a few voxels in a hundred, so a tree of them beats a distance transform of the volume.
    surfaces = [_surface(mask) for mask in (a, b)]
    places = [np.flatnonzero(surface) for surface in surfaces]
    points = [np.column_stack(np.unravel_index(own, a.shape)) * np.asarray(spacing, float) for own in places]
    directed = []
    for ours, theirs in ((0, 1), (1, 0)):
        apart, distances = ~surfaces[theirs].ravel()[places[ours]], np.zeros(len(places[ours]))
        tree = KDTree(points[theirs], leafsize=32, balanced_tree=False, compact_nodes=False)
        distances[apart] = tree.query(points[ours][apart], workers=-1)[0]
        directed.append(distances)
    return max(float(np.percentile(d, 95)) for d in directed), float(np.percentile(np.concatenate(directed), 95))


@dataclass(frozen=True)
class Side:
    """The nuclei of one label volume."""

    labels: np.ndarray
    voxels: np.ndarray
    matched: np.ndarray  # Whether each has a partner on the other side.
    covered: np.ndarray  # The share of each that lies on any nucleus of the other side.


def match_nuclei(predicted: np.ndarray, truth: np.ndarray, iou: float = 0.5) -> tuple[Side, Side]:
    """Pair as many nuclei as can be, one to one, among those whose intersection over union reaches `iou`."""
    masks = predicted > 0, truth > 0
    found = [np.unique(own[mask], return_counts=True) for own, mask in zip((predicted, truth), masks, strict=True)]
    (ours, our_sizes), (theirs, their_sizes), both = *found, masks[0] & masks[1]
    cells = np.searchsorted(ours, predicted[both]) * len(theirs) + np.searchsorted(theirs, truth[both])
    cells, shared = np.unique(cells, return_counts=True)
    rows, columns = np.divmod(cells, max(len(theirs), 1))
    close = shared >= iou * (our_sizes[rows] + their_sizes[columns] - shared)
    graph = sparse.csr_array((shared[close], (rows[close], columns[close])), (len(ours), len(theirs)))
    partners = maximum_bipartite_matching(graph, "column")
    return (
        Side(ours, our_sizes, partners >= 0, np.bincount(rows, shared, len(ours)) / our_sizes),
        Side(
            theirs,
            their_sizes,
            np.isin(np.arange(len(theirs)), partners),
            np.bincount(columns, shared, len(theirs)) / their_sizes,
        ),
    )


def nuclei_scores(
    predicted: np.ndarray, truth: np.ndarray, spacing: Sequence[float], iou: float = 0.5
) -> dict[str, Any]:
    """Dice and HD95 of the whole foregrounds, as in the BIT paper, and scores of single nuclei.

    Args:
        spacing: µm along each axis. For a 2D image the mean size is an area.
    """
    masks, (ours, theirs) = (predicted > 0, truth > 0), match_nuclei(predicted, truth, iou)
    (hd95, pooled), kept, counts = (
        hausdorff_95(*masks, spacing),
        int(ours.matched.sum()),
        (len(ours.labels), len(theirs.labels)),
    )
    size = "mean_volume_um3" if predicted.ndim == 3 else "mean_area_um2"
    sizes = [
        float(side.voxels.mean() * math.prod(spacing)) if len(side.voxels) else math.nan for side in (ours, theirs)
    ]
    return {
        "dice": dice(*masks),
        "hd95_um": hd95,
        "hd95_pooled_um": pooled,
        size: sizes[0],
        f"true_{size}": sizes[1],
        "f1": 2 * kept / sum(counts) if any(counts) else 1.0,
        "nuclei": counts[0],
        "true_nuclei": counts[1],
        "kept": kept,
        "invented": counts[0] - kept,
        "missed": counts[1] - kept,
        "invented_outright": int((~ours.matched & (ours.covered < OUTRIGHT)).sum()),
        "missed_outright": int((~theirs.matched & (theirs.covered < OUTRIGHT)).sum()),
    }
