"""Fields placed by their stage positions, flat-fielded and blended. Places are (x, y) in pixels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

from slidefree.imaging.image import Level
from slidefree.imaging.resample import pooled_to

Fields = Any  # (N, Y, X, C) float32, sliced on demand.
MIN_OVERLAP = 12  # Pixels.
STAGE_ERROR = 0.04  # Of a field's side.
MIN_CORRELATION = 0.5
MAX_PAIRS = 400  # From which the shading is fitted.
# On the shading's terms. Overlaps see only a field's rim, where a fourth power looks like a second.
RIDGE = [1e-3] * 5 + [1.0] * 3
# A stage's axes may be reversed or swapped against the camera's. The first is the plain case.
ORIENTATIONS = [np.diag([sx, sy])[order] for order in ([0, 1], [1, 0]) for sx in (1, -1) for sy in (1, -1)]


def _neighbours(places: np.ndarray, size: np.ndarray) -> list[list[int]]:
    """The pairs of fields that share a strip along one side."""
    pairs = KDTree(places / (size - MIN_OVERLAP)).query_pairs(1, p=np.inf, output_type="ndarray")
    apart = np.abs(places[pairs[:, 0]] - places[pairs[:, 1]]) / size
    return sorted(pairs[apart.min(1) < 0.5].tolist())


def _overlap(offset: np.ndarray, size: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """The shared rows and columns in each of two fields, of which the second lies at `offset`."""
    for shift in (offset, -offset):
        (left, top), (right, bottom) = np.maximum(shift, 0), np.minimum(size, size + shift)
        yield slice(int(top), int(bottom)), slice(int(left), int(right))


def _match(fields: Fields, i: int, j: int, offset: np.ndarray) -> tuple[np.ndarray, float]:
    """Where field j really lies from field i, near `offset`, and the correlation there."""
    size, offset = np.array(fields.shape[2:0:-1]), np.rint(offset).astype(int)
    a, b = (fields[(k, *span)].sum(-1) for k, span in zip((i, j), _overlap(offset, size), strict=True))
    a, b = (cv2.GaussianBlur(part, (0, 0), 1) - cv2.GaussianBlur(part, (0, 0), 8) for part in (a, b))
    ry, rx = (min(round(STAGE_ERROR * size.max()) + 4, side // 3) for side in a.shape)
    _, best, _, found = cv2.minMaxLoc(cv2.matchTemplate(a, b[ry:-ry, rx:-rx], cv2.TM_CCOEFF_NORMED))
    within_reach = 0 < found[0] < 2 * rx and 0 < found[1] < 2 * ry
    return offset + found - (rx, ry), best if within_reach and min(a.std(), b.std()) > 0 else 0.0


def place_fields(fields: Fields, stage: np.ndarray) -> np.ndarray:
    """Whole-pixel corners from (N, 2) stage positions in pixels, corrected wherever neighbours overlap."""
    size = np.array(fields.shape[2:0:-1])

    def fit(places: np.ndarray) -> float:
        pairs = _neighbours(places, size)
        spread = pairs[:: len(pairs) // 24 + 1]
        return sum(_match(fields, i, j, places[j] - places[i])[1] > MIN_CORRELATION for i, j in spread) / max(
            len(spread), 1
        )

    places = max((stage @ turn for turn in ORIENTATIONS), key=fit)
    matches = [(i, j, *_match(fields, i, j, places[j] - places[i])) for i, j in _neighbours(places, size)]
    if trusted := [(i, j, offset) for i, j, offset, score in matches if score > MIN_CORRELATION]:
        first, second, offsets = map(np.array, zip(*trusted, strict=True))
        identity = sparse.eye_array(len(places), format="csr")
        difference = identity[second] - identity[first]
        # Least squares, with a weak pull to the stage for the fields that overlap nothing. A match that slid along
        # parallel fibres disagrees with the loops around it, and loses its weight.
        reported, weights = places, np.ones(len(offsets))
        for _ in range(10):
            weighted = difference.T.multiply(weights)
            normal = sparse.csc_array(weighted @ difference + 1e-4 * identity)
            places = spsolve(normal, weighted @ offsets + 1e-4 * reported)
            weights = 1 / (1 + (2 * np.linalg.norm(difference @ places - offsets, axis=1)) ** 2)
    places = np.rint(places - places[0]).astype(int)
    return places - places.min(0)


def _shading_terms(span: tuple[slice, slice], size: np.ndarray, cells: tuple[int, int]) -> np.ndarray:
    """(cells, 8) terms of the logarithm of the illumination, on a grid over part of a field."""
    y, x = np.meshgrid(
        *(
            2 * (part.start + (np.arange(count) + 0.5) * (part.stop - part.start) / count) / side - 1
            for part, count, side in zip(span, cells, size[::-1], strict=True)
        ),
        indexing="ij",
    )
    return np.stack([x, y, x * x, y * y, x * y, x**4, y**4, x * x * y * y], -1).reshape(-1, 8)


def _pooled(pixels: np.ndarray, cells: tuple[int, int]) -> np.ndarray:
    return pooled_to(pixels, *cells).reshape(cells[0] * cells[1], -1)


def estimate_shading(fields: Fields, corners: np.ndarray) -> np.ndarray:
    """The (Y, X, C) illumination with mean one.

    Where two fields overlap, their ratio is that of the illumination alone, whatever the tissue. The mean of all
    fields also shows it, less surely, and decides when they only abut.
    """
    count, height, width, channels = fields.shape
    size, whole, cells = np.array([width, height]), (slice(0, height), slice(0, width)), (16, 16)
    if count < 2:
        return np.ones(fields.shape[1:], np.float32)
    mean = np.mean([_pooled(fields[i], cells) for i in range(0, count, count // MAX_PAIRS + 1)], axis=0)
    terms = _shading_terms(whole, size, cells)
    equations = [
        (
            terms - terms.mean(0),
            mean,
            np.broadcast_to(np.exp(np.log(mean.clip(1e-6)).mean(0)), mean.shape),
            1e-4 * min(count, 100),
        )
    ]
    pairs = _neighbours(corners, size)
    for i, j in pairs[:: len(pairs) // MAX_PAIRS + 1]:
        here, there = _overlap(corners[j] - corners[i], size)
        grid = min(16, (here[0].stop - here[0].start) // 4), min(16, (here[1].stop - here[1].start) // 4)
        difference = _shading_terms(here, size, grid) - _shading_terms(there, size, grid)
        equations.append((difference, _pooled(fields[(i, *here)], grid), _pooled(fields[(j, *there)], grid), 1.0))
    design, a, b = (np.concatenate([equation[k] for equation in equations]) for k in range(3))
    trust = np.concatenate([np.full(len(equation[0]), equation[3]) for equation in equations])
    shading = []
    for c in range(channels):
        dimmer = np.minimum(a[:, c], b[:, c]).clip(0)
        root = np.sqrt(trust) * np.minimum(dimmer / (np.percentile(dimmer, 90) + 1e-30), 1)  # Dark cells are all noise.
        weighted, ratio = design * root[:, None], np.log(a[:, c].clip(1e-6) / b[:, c].clip(1e-6))
        coefficients = np.linalg.solve(weighted.T @ weighted + np.diag(RIDGE), weighted.T @ (ratio * root))
        shading.append(np.exp(_shading_terms(whole, size, (height, width)) @ coefficients).reshape(height, width))
    return np.dstack([plane / plane.mean() for plane in shading]).astype(np.float32)


@dataclass(frozen=True)
class Mosaic:
    fields: Fields
    corners: np.ndarray
    shading: np.ndarray

    def level(self) -> Level:
        height, width = self.fields.shape[1:3]
        # Each field fades towards its edge, where it is dimmest and least sure.
        taper = np.outer(*(np.minimum(np.arange(side) + 1, side - np.arange(side)) for side in (height, width)))
        weight = taper[..., None].astype(np.float32)

        def read(z: int, rows: slice, columns: slice) -> np.ndarray:
            start, stop = np.array([columns.start, rows.start]), np.array([columns.stop, rows.stop])
            total = np.zeros((*(stop - start)[::-1], self.fields.shape[3]), np.float32)
            weights = np.full((*total.shape[:2], 1), 1e-12, np.float32)
            lows, highs = np.maximum(self.corners, start), np.minimum(self.corners + np.array([width, height]), stop)
            for i in np.flatnonzero((highs > lows).all(1)):
                source, target = (
                    tuple(map(slice, (lows[i] - at)[::-1], (highs[i] - at)[::-1])) for at in (self.corners[i], start)
                )
                total[target] += self.fields[(i, *source)] / self.shading[source] * weight[source]
                weights[target] += weight[source]
            return total / weights

        right, bottom = self.corners.max(0).tolist()
        return Level(bottom + height, right + width, read)
