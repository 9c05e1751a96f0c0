"""What two modalities have in common: the local pattern of their stains, and the direction of their structures."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from slidefree.imaging.image import Image, Level
from slidefree.imaging.tissue import BLACK, Tissue

RIDGE = 1e-4  # Of the strongest channel's variance.


@dataclass(frozen=True)
class Side:
    """One image of a pair, with its tissue."""

    image: Image
    tissue: Tissue

    @property
    def mpp(self) -> float:
        return self.image.require_mpp()

    @property
    def shape(self) -> tuple[int, int]:
        return self.image.height, self.image.width

    @cached_property
    def pyramid(self) -> Image:
        """The image with its overview as one more level, so that coarse views need no second pass over the file."""
        overview = self.tissue.overview
        if self.image.levels[-1].width <= overview.shape[1]:
            return self.image
        filled = np.where(np.isnan(overview), self.tissue.background, overview)
        filled = np.dstack([filled, *[np.ones(filled.shape[:2])] * self.image.alpha])
        level = Level(len(filled), filled.shape[1], lambda _, rows, columns: filled[rows, columns])
        as_float = replace(self.image, dtype=np.dtype(np.float32))
        return replace(as_float, levels=(*self.image.levels, level))

    def tissue_at(self, points: np.ndarray) -> np.ndarray:
        """Whether each of (..., 2) level-0 points lies on tissue."""
        mask = np.pad(self.tissue.mask, 1)
        cells = np.floor(points * np.divide(self.tissue.mask.shape, self.shape)[::-1]).astype(int) + 1
        return mask[cells[..., 1].clip(0, len(mask) - 1), cells[..., 0].clip(0, mask.shape[1] - 1)]

    @cached_property
    def tissue_circle(self) -> tuple[np.ndarray, float]:
        """The centre and radius, in level-0 pixels, of a circle around nearly all the tissue."""
        points = (np.argwhere(self.tissue.mask) + 0.5)[:, ::-1] * self.image.width / self.tissue.mask.shape[1]
        centre = np.percentile(points, (1, 99), axis=0).mean(0)
        return centre, float(np.percentile(np.linalg.norm(points - centre, axis=1), 98)) + 1

    def density(self, pixels: np.ndarray) -> np.ndarray:
        """(h, w, C) pixels as amounts of stain, 0 on the background and wherever nothing is known."""
        background = self.tissue.background.astype(np.float32)
        if self.tissue.modality == "he":
            transmitted = np.nan_to_num(pixels / background, nan=1).clip(0.02, 1)
            black = cv2.dilate((transmitted.max(-1) < BLACK).astype(np.uint8), np.ones((3, 3), np.uint8))
            return -np.log(transmitted) * (1 - black[..., None])
        # A logarithm, so that faint fibres count beside bright ones.
        return np.log1p(np.nan_to_num(pixels - background, posinf=0).clip(0) / self.tissue.level.astype(np.float32))


def blur(planes: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(planes, (0, 0), sigma).reshape(planes.shape)


def band_pass(planes: np.ndarray, fine: float = 0.7, coarse: float = 4.0) -> np.ndarray:
    return blur(planes, fine) - blur(planes, coarse)


def stain_patterns(density: np.ndarray) -> np.ndarray:
    """The fine pattern of each channel and of each product of two: collagen is a middling pink, which no sum picks."""
    i, j = np.triu_indices(density.shape[2] if density.shape[2] <= 3 else 0)
    bounded = np.tanh(density)
    return band_pass(np.dstack([density, bounded[..., i] * bounded[..., j]]))


def levelled(planes: np.ndarray, floor: float, sigma: float = 8.0) -> np.ndarray:
    """Divide (h, w, C) by its local contrast. Contrast well below `floor` stays small, as it is noise."""
    return planes / np.sqrt(blur(np.square(planes).sum(-1, keepdims=True), sigma) + np.float32(floor**2 + 1e-12))


def directions(density: np.ndarray) -> np.ndarray:
    """(h, w, 3): the gradient with its angle doubled, so that its sign is gone, and then its squared length."""
    smooth = blur(density, 0.8)
    dx, dy = (cv2.Sobel(smooth, -1, *order).reshape(density.shape) for order in ((1, 0), (0, 1)))
    xx, yy, xy = (np.einsum("hwc,hwc->hw", a, b) for a, b in ((dx, dx), (dy, dy), (dx, dy)))
    return np.dstack([xx - yy, 2 * xy, xx + yy])


def whitening(samples: np.ndarray) -> np.ndarray:
    """The (C, C) matrix that makes (N, C) samples uncorrelated, strongest first, without blowing up idle channels."""
    variances, axes = np.linalg.eigh(samples.T.astype(float) @ samples / max(len(samples), 1))
    return (axes / np.sqrt(variances.clip(0) + RIDGE * variances.max() + 1e-20))[:, ::-1].astype(np.float32)


def canonical_pair(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Projections of aligned (N, A) and (N, B) samples onto at most two channels that correlate best.

    This canonical correlation learns, for the pair at hand, which mix of stains glows in the other modality.
    """
    white_a, white_b = whitening(a), whitening(b)
    left, strength, right = np.linalg.svd((a @ white_a).T @ (b @ white_b) / max(len(a), 1), full_matrices=False)
    weight = np.sqrt(strength[:2] / max(strength[0], 1e-12))
    return white_a @ left[:, :2] * weight, white_b @ right[:2].T * weight
