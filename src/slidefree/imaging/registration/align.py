"""From two images to a transform, its estimated error, and where it can be trusted."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from slidefree.errors import InputError
from slidefree.imaging.registration.features import Side
from slidefree.imaging.registration.fitting import fit_affine, fit_spline
from slidefree.imaging.registration.matching import BLOCK, Matches, match_blocks
from slidefree.imaging.registration.search import candidate_affines
from slidefree.imaging.transform import Transform

CANDIDATES = 20
FIRST_RADIUS = 100  # The smaller tissue's radius in pixels at the first level.
MAX_BLOCKS = 3000  # Per level. With the levels' count, this bounds the time on a slide of any size.
AGREEING = 2.0  # Level pixels between a block's own best place and where the other blocks put it.
MIN_AGREEMENT = 0.35  # A finer level is used if so many of its blocks agree. Chance gives about 0.15.
MIN_LEAD = 2.0  # Of the best candidate's support over the sixth best's. A slide may hold five serial sections.
TRUSTED = 0.4  # The confidence from which a place counts as aligned.
CONFIDENCE_SIDE = 256


@dataclass(frozen=True)
class Alignment:
    transform: Transform
    error_um: float  # The median distance of a block's match from a fit that did not see the block.
    level_mpp: float  # The finest pixel size at which the images match, and at which the error was measured.
    confidence: np.ndarray  # (h, w) over the fixed image: the local share of agreeing blocks, 0 off the tissue.


class MismatchError(InputError):
    def __init__(self, finding: str, remedy: str = "give --landmarks") -> None:
        super().__init__(
            f"{finding}. Check that both show the same tissue and that their pixel sizes are right, or {remedy}."
        )
        self.finding = finding


def _refusal(fixed: Side, moving: Side, cause: str) -> InputError:
    return MismatchError(f"{moving.image.source} does not match {fixed.image.source}: {cause}")


@dataclass(frozen=True)
class _Level:
    """The blocks of one level, and how far each misses a transform."""

    matches: Matches
    misses: np.ndarray

    @property
    def residuals(self) -> np.ndarray:
        return np.linalg.norm(self.misses, axis=1)

    @property
    def agreeing(self) -> np.ndarray:
        return (self.residuals < AGREEING) & (self.matches.strength > 0)

    @property
    def consistent(self) -> np.ndarray:
        return self.agreeing | self.matches.fit_nearly_as_well(self.misses)

    @property
    def support(self) -> float:
        """The summed strength of the blocks that agree."""
        return float((self.matches.strength / (1 + (self.residuals / AGREEING) ** 2)).sum())

    def lies_in_place(self) -> bool:
        """Whether the clearer half of the blocks miss by under a pixel, and most of the others do not object."""
        clearer = self.matches.strength >= np.median(self.matches.strength)
        return bool(np.median(self.residuals[clearer]) < 1 and self.consistent.mean() >= 0.6)

    def beats_chance(self) -> bool:
        # Unrelated tissue gives each block a support of about 0.04, and the search picks the luckiest pose.
        count = len(self.misses)
        return self.support > 0.04 * count + 0.25 * math.sqrt(count) and bool(self.agreeing.mean() >= MIN_AGREEMENT)


def _steps(fixed: Side, moving: Side, scale: float) -> list[float]:
    """Pixel sizes from coarse to fine. Matching finer than the coarser image's pixels would add only noise."""
    finest = max(1.0, 0.75 / scale)
    first = max(finest, min(fixed.tissue_circle[1], moving.tissue_circle[1] / scale) / FIRST_RADIUS)
    return list(np.geomspace(first, finest, math.ceil(math.log2(first / finest)) + 1).tolist())


def _affine_from(fixed: Side, moving: Side, start: Transform) -> tuple[float, Transform]:
    """One round of affine refinement at the first level, with its support."""
    step = _steps(fixed, moving, start.scale)[0]
    matches = match_blocks(fixed, moving, start, step=step, reach=7, max_blocks=MAX_BLOCKS)
    if matches is None:
        return 0.0, start
    transform = fit_affine(matches, start)
    stretches = np.linalg.svd(transform.affine[:, :2], compute_uv=False) / start.scale
    if not (stretches.min() > 0.6 and stretches.max() < 1.6):  # The few blocks lay in a line.
        return 0.0, start
    return _Level(matches, matches.misses(transform)).support, transform


def _searched(fixed: Side, moving: Side) -> Transform:
    starts = (Transform(affine, fixed.shape) for affine in candidate_affines(fixed, moving, CANDIDATES))
    ranked = sorted((_affine_from(fixed, moving, start) for start in starts), key=lambda found: -found[0])
    if ranked[0][0] <= MIN_LEAD * ranked[5][0]:
        raise _refusal(fixed, moving, "no rotation, mirror and scale fits clearly better than the others")
    return ranked[0][1]


def _confidence(fixed: Side, moving: Side, transform: Transform, levels: list[_Level]) -> np.ndarray:
    """At each place, the share of consistent blocks among the nine nearest, over the two finest levels."""
    cells = [max(1, round(side * CONFIDENCE_SIDE / max(fixed.shape))) for side in fixed.shape]
    ys, xs = ((np.arange(count) + 0.5) * side / count for count, side in zip(cells, fixed.shape, strict=True))
    places = np.dstack(np.meshgrid(xs, ys))
    shared = moving.tissue_at(transform.on_grid(ys, xs).transpose(1, 2, 0)) & fixed.tissue_at(places)
    shares = []
    for level in levels[-2:]:
        distances, nearest = KDTree(level.matches.points).query(places[shared], min(9, len(level.misses)))
        weights = 1 / (1 + (distances / (BLOCK * level.matches.step)) ** 2)
        shares.append(np.average(level.consistent[nearest], -1, weights))
    confidence = np.zeros(shared.shape, np.float32)
    confidence[shared] = np.mean(shares, axis=0).clip(0.01)  # Zero is kept for where there is no shared tissue.
    return confidence


def _alignment(fixed: Side, moving: Side, transform: Transform, levels: list[_Level]) -> Alignment:
    finest = levels[-1]
    mpp = finest.matches.step * fixed.mpp
    error_um = float(np.median(finest.residuals[finest.matches.strength > 0])) * mpp
    return Alignment(transform, error_um, mpp, _confidence(fixed, moving, transform, levels))


def _refined(fixed: Side, moving: Side, transform: Transform, step: float) -> tuple[Transform, _Level] | None:
    """The transform bent to fit one level, or None if the images do not match at that level."""
    for reach in (6, 5):
        matches = match_blocks(fixed, moving, transform, step=step, reach=reach, max_blocks=MAX_BLOCKS)
        if matches is None:
            return None
        transform, misses = fit_spline(matches, transform)
        level = _Level(matches, misses)
        if len(misses) > MAX_BLOCKS / 2:  # So many blocks settle the fit in one round.
            break
    return (transform, level) if level.beats_chance() else None


def align(fixed: Side, moving: Side, start: np.ndarray | None = None) -> Alignment:
    """Register `moving` to `fixed`, or refuse. `start` is a rough (2, 3) map that replaces the global search."""
    for side in (fixed, moving):
        if not side.tissue.mask.any():
            raise InputError(f"{side.image.source}: shows no tissue to register. Check the file and its modality.")
    transform = _searched(fixed, moving) if start is None else Transform(start, fixed.shape)
    for _ in range(1 if start is None else 3):
        _, transform = _affine_from(fixed, moving, transform)
    levels: list[_Level] = []
    for step in _steps(fixed, moving, transform.scale):
        if (refined := _refined(fixed, moving, transform, step)) is None:
            break  # As between adjacent sections, whose glands match and whose cells do not.
        transform, level = refined
        levels.append(level)
    if not levels:
        raise _refusal(fixed, moving, "too few of their parts agree on any alignment")
    return _alignment(fixed, moving, transform, levels)


def identity(fixed: Side, moving: Side) -> Transform | None:
    """The map between two images that cover one field, or None if their sizes in µm differ."""
    zoom = np.divide(moving.shape, fixed.shape)[::-1]
    if np.abs(zoom * moving.mpp / fixed.mpp - 1).max() > 0.01:
        return None
    return Transform(np.column_stack([np.diag(zoom), (0, 0)]), fixed.shape)


def as_they_lie(fixed: Side, moving: Side) -> Alignment | None:
    """The identity, if the images cover one field and already agree, so that their pixels need no resampling."""
    transform = identity(fixed, moving)
    if transform is None:
        return None
    steps, levels = _steps(fixed, moving, transform.scale), []
    # The overviews cover all the tissue and are at hand. The finest level gets spot checks.
    coarse = max(fixed.image.width / side.tissue.mask.shape[1] for side in (fixed, moving))
    for step, max_blocks in {max(coarse, steps[-1]): MAX_BLOCKS, steps[-1]: 48}.items():
        matches = match_blocks(fixed, moving, transform, step=step, reach=5, max_blocks=max_blocks)
        level = None if matches is None else _Level(matches, matches.misses(transform))
        if level is None or not level.beats_chance() or not level.lies_in_place():
            return None
        levels.append(level)
    return _alignment(fixed, moving, transform, levels)
