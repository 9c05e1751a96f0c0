"""Block matching: how far each part of the fixed image is from its place in the warped moving image."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from slidefree.imaging.registration.features import (
    Side,
    band_pass,
    canonical_pair,
    directions,
    levelled,
    stain_patterns,
)
from slidefree.imaging.resample import shrunk
from slidefree.imaging.transform import Transform, warped
from slidefree.parallel import map_ahead

BLOCK = 32  # Pixels a side, at the level being matched. Blocks do not overlap, so their errors are independent.
CONTEXT = 12  # Pixels around a window that the filters need.
LEARNING_BLOCKS = 400  # About so many blocks teach the correspondence of the channels.

Window = tuple[slice, slice]  # Rows and columns of blocks that are read together.


@dataclass(frozen=True)
class Matches:
    points: np.ndarray  # (N, 2) block centres in fixed pixels.
    targets: np.ndarray  # (N, 2) their best places in moving pixels.
    strength: np.ndarray  # (N,) the height of each peak, up to about 1. It is 0 if the peak lies out of reach.
    shifts: np.ndarray  # (N, 2) from the centre of each score map to its peak, in level pixels.
    scores: np.ndarray  # (N, 2 reach + 1, 2 reach + 1)
    step: float  # Fixed pixels per pixel of the level.

    def misses(self, transform: Transform) -> np.ndarray:
        """(N, 2) from where `transform` puts each point to its best place, in level pixels of the fixed image."""
        return (transform.undo_affine(self.targets) - self.points - transform.displacement(self.points)) / self.step

    def residuals(self, transform: Transform) -> np.ndarray:
        return np.linalg.norm(self.misses(transform), axis=1)

    def fit_nearly_as_well(self, misses: np.ndarray) -> np.ndarray:
        """Whether each block scores near its peak that far from it, as along parallel fibres, where it can slide."""
        x, y = (self.shifts - misses + len(self.scores[0]) // 2).T
        there = ndimage.map_coordinates(self.scores, [np.arange(len(x)), y, x], order=1)
        return there > 0.75 * self.scores.max((1, 2)).clip(0.2)


def _tissue_blocks(fixed: Side, moving: Side, transform: Transform, shape: tuple[int, int]) -> np.ndarray:
    """Which blocks of a level of `shape` hold tissue in both images, by 3 x 3 probes each."""
    rows, columns = (-(-side // BLOCK) for side in shape)
    ys = (np.arange(3 * rows) + 0.5) * BLOCK / 3 * fixed.shape[0] / shape[0]
    xs = (np.arange(3 * columns) + 0.5) * BLOCK / 3 * fixed.shape[1] / shape[1]
    both = fixed.tissue_at(np.dstack(np.meshgrid(xs, ys)))
    both &= moving.tissue_at(transform.on_grid(ys, xs).transpose(1, 2, 0))
    return both.reshape(rows, 3, columns, 3).sum((1, 3)) >= 3


def _windows(blocks: np.ndarray, max_blocks: int) -> list[Window]:
    """Large windows over all the tissue or, if that is too much, small ones spread evenly over it."""
    cells = np.argwhere(blocks)
    if len(cells) <= max_blocks:
        side, corners = 8, np.unique(cells // 8, axis=0) * 8
    else:
        pitch = 2 * np.sqrt(len(cells) / max_blocks)
        _, first = np.unique(np.floor(cells / pitch), axis=0, return_index=True)
        side, corners = 2, cells[first]
    return [
        (slice(row, min(row + side, blocks.shape[0])), slice(column, min(column + side, blocks.shape[1])))
        for row, column in corners.tolist()
    ]


def peak(scores: np.ndarray) -> tuple[float, float, float]:
    """The (x, y) of a square score map's peak from its centre, to a fraction of a pixel, and its height."""
    _, best, _, (x, y) = cv2.minMaxLoc(scores)
    reach = len(scores) // 2
    if max(abs(x - reach), abs(y - reach)) == reach:  # It may lie beyond.
        return x - reach, y - reach, 0.0

    def vertex(before: float, after: float) -> float:
        return (after - before) / (2 * (2 * best - before - after) + 1e-12)

    dx, dy = vertex(scores[y, x - 1], scores[y, x + 1]), vertex(scores[y - 1, x], scores[y + 1, x])
    return x - reach + dx, y - reach + dy, max(best, 0)


def _comparable(density: np.ndarray, projection: np.ndarray) -> np.ndarray:
    """Features of one side that correlate with the other side's where the two are aligned."""
    tensor = directions(density)
    direction = tensor[..., :2] / (tensor[..., 2:] + tensor[..., 2].mean() + 1e-12)
    return np.dstack([levelled(stain_patterns(density) @ projection, 0.5), 1.5 * band_pass(direction, 0.5, 6)])


def match_blocks(
    fixed: Side, moving: Side, transform: Transform, *, step: float, reach: int, max_blocks: int
) -> Matches | None:
    """Match at a pixel size of `step` fixed pixels, up to `reach` such pixels from where `transform` points.

    None if too few blocks find a match to fit anything.
    """
    views = shrunk(fixed.pyramid, step, fill=np.nan), warped(moving.pyramid, transform, step=step, fill=np.nan)
    shape, margin = (views[0].height, views[0].width), reach + CONTEXT
    blocks = _tissue_blocks(fixed, moving, transform, shape)
    windows = _windows(blocks, max_blocks)
    if not windows:
        return None

    def densities(index: int) -> list[np.ndarray]:
        corner = (span.start * BLOCK - margin for span in windows[index])
        box = *corner, *(count * BLOCK + 2 * margin for count in blocks[windows[index]].shape)
        return [side.density(view.read(*box, fill=np.nan)) for side, view in zip((fixed, moving), views, strict=True)]

    teachers = range(0, len(windows), max(1, min(int(blocks.sum()), max_blocks) // LEARNING_BLOCKS))
    seen = dict(zip(teachers, map_ahead(densities, teachers), strict=True))
    samples = (
        np.concatenate([np.concatenate(stain_patterns(density)[::2, ::2]) for density in side])
        for side in zip(*seen.values(), strict=True)
    )
    projections = canonical_pair(*samples)

    def matched(index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        ours, theirs = map(_comparable, seen.get(index) or densities(index), projections)
        (rows, columns), found = windows[index], []
        for i, j in np.argwhere(blocks[rows, columns]):
            y, x = margin + i * BLOCK, margin + j * BLOCK
            around = theirs[y - reach : y + BLOCK + reach, x - reach : x + BLOCK + reach]
            scores = cv2.matchTemplate(around, ours[y : y + BLOCK, x : x + BLOCK], cv2.TM_CCORR) / BLOCK**2
            found.append((np.array([columns.start + j + 0.5, rows.start + i + 0.5]) * BLOCK, scores))
        return found

    found = [block for window in map_ahead(matched, range(len(windows))) for block in window]
    centres, scores = (np.stack(column) for column in zip(*found, strict=True))
    peaks, to_fixed = np.array([peak(each) for each in scores]), np.divide(fixed.shape, shape)[::-1]
    shifts, strength = peaks[:, :2], peaks[:, 2]
    if np.count_nonzero(strength) < 4:
        return None
    return Matches(centres * to_fixed, transform((centres + shifts) * to_fixed), strength, shifts, scores, step)
