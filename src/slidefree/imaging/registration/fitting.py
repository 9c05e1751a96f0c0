"""Transforms fitted to matched points, of which many may be wrong."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from slidefree.imaging.registration.matching import BLOCK, Matches
from slidefree.imaging.transform import Transform, spline_design

MAX_CONTROLS = 48  # Along the longer side.
STIFFNESSES = 1000.0, 100.0, 10.0, 1.0, 0.1
FOLDS = 4


def affine_through(points: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """The least-squares (2, 3) map of (N, 2) points onto targets."""
    root = np.sqrt(np.ones(len(points)) if weights is None else weights)[:, None]
    return np.linalg.lstsq(np.column_stack([points, np.ones(len(points))]) * root, targets * root)[0].T


def _trust(matches: Matches, residuals: np.ndarray, scale: float) -> np.ndarray:
    """Strong peaks count more, and those far from the fit hardly at all (Geman-McClure)."""
    return (matches.strength / (matches.strength.mean() + 1e-12)) ** 2 / (1 + (residuals / scale) ** 2) ** 2 + 1e-9


def fit_affine(matches: Matches, start: Transform) -> Transform:
    transform = start
    for scale in np.geomspace(len(matches.scores[0]), 2, 8):
        weights = _trust(matches, matches.residuals(transform), scale)
        transform = Transform(affine_through(matches.points, matches.targets, weights), start.shape)
    return transform


def _bending(rows: int, columns: int) -> sparse.csr_array:
    """The thin-plate energy of a control grid."""

    def difference(count: int, order: int) -> sparse.csr_array:
        return sparse.csr_array(np.diff(np.eye(count), order, axis=0))

    terms = [(2, 0, 1.0), (0, 2, 1.0), (1, 1, 2.0)]
    operators = [(sparse.kron(difference(rows, i), difference(columns, j)), weight) for i, j, weight in terms]
    return sum(weight * operator.T @ operator for operator, weight in operators) + 1e-7 * sparse.eye_array(
        rows * columns
    )


def fit_spline(matches: Matches, start: Transform) -> tuple[Transform, np.ndarray]:
    """Add a smooth correction to `start`, as stiff as predicts held-out blocks best.

    Also returns each block's (N, 2) miss, in level pixels, of a fit that did not see it.
    """
    spacing = max(BLOCK * matches.step, max(start.shape) / MAX_CONTROLS)
    rows, columns = (int(np.ceil(side / spacing)) + 3 for side in start.shape)
    design, bending = spline_design(matches.points, start.shape, rows, columns), _bending(rows, columns)
    shifts = matches.misses(start)

    def solve(weights: np.ndarray, stiffness: float) -> np.ndarray:
        weighted = design.T.multiply(weights)
        return splu(sparse.csc_array(weighted @ design + stiffness * bending)).solve(weighted @ shifts)

    # Folds are patches about as wide as the control grid's cells, so that a held-out block has no twin.
    cells = (matches.points // max(spacing, BLOCK * matches.step)).astype(int)
    folds = (cells[:, 0] + 2 * cells[:, 1]) % FOLDS
    best, controls = None, np.zeros((rows * columns, 2))
    for stiffness in STIFFNESSES:
        for scale in (3.0, 1.5):
            weights = _trust(matches, np.linalg.norm(shifts - design @ controls, axis=1), scale)
            controls = solve(weights, stiffness)
        misses = shifts - np.choose(
            folds[:, None], [design @ solve(weights * (folds != k), stiffness) for k in range(FOLDS)]
        )
        squared = np.square(misses).sum(1)
        loss = (matches.strength * squared / (squared + 1.5**2)).sum()
        if best is not None and loss > best[0]:
            break
        best = loss, controls, misses
    assert best is not None
    # The earlier spline, on the new control grid.
    ys, xs = (np.linspace(0, side, 2 * count) for side, count in zip(start.shape, (rows, columns), strict=True))
    grid = np.dstack(np.meshgrid(xs, ys)).reshape(-1, 2)
    dense = spline_design(grid, start.shape, rows, columns)
    earlier = splu(sparse.csc_array(dense.T @ dense)).solve(dense.T @ start.displacement(grid))
    return Transform(start.affine, start.shape, (earlier + best[1] * matches.step).reshape(rows, columns, 2)), best[2]
