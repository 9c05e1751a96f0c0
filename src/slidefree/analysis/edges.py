"""Tiles at the tissue's edge. To an encoder their glass outweighs their tissue, so they would cluster by it."""

from collections.abc import Iterable

import numpy as np
from scipy.spatial import KDTree

from slidefree.inference.features import FeatureFile

BARE = 0.05  # A tile with less tissue is glass, and stays as it is.
REACH = 1.5  # In tiles: the eight neighbours.


def at_edge(file: FeatureFile) -> np.ndarray:
    return (file.tissue >= BARE) & (file.tissue < 0.999)


def _powers(tissue: np.ndarray) -> np.ndarray:
    return np.vander(1 - tissue.astype(np.float64), 3, increasing=True)


def fit_glass(slides: Iterable[tuple[FeatureFile, np.ndarray]]) -> np.ndarray:
    """(3, D): the average tile's features as a parabola in its share of glass, by least squares over all slides."""
    products, sums = np.zeros((3, 3)), np.zeros((3, 1))
    for file, features in slides:
        powers = _powers(file.tissue) * (file.tissue >= BARE)[:, None]
        products, sums = products + powers.T @ powers, sums + powers.T @ features
    return np.asarray(np.linalg.lstsq(products, sums, rcond=1e-6)[0])


def without_glass(file: FeatureFile, features: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """(N, D) features as if the tissue in and around each edge tile went on over its glass. Other tiles keep theirs.

    What so much glass does to the average tile is taken away, and the glass's share is filled with the mean of the
    neighbourhood, in which each tile counts by its tissue.
    """
    edge, held = np.flatnonzero(at_edge(file)), np.flatnonzero(file.tissue >= BARE)
    tissue, tree = file.tissue, KDTree(file.coords[held])
    differences = features - (_powers(tissue) @ glass).astype(np.float32)
    mended = features.copy()
    for row, near in zip(edge, tree.query_ball_point(file.coords[edge], REACH * file.extent), strict=True):
        around = np.average(differences[held[near]], 0, tissue[held[near]])
        mended[row] = glass[0] + differences[row] + (1 - tissue[row]) * around
    return mended
