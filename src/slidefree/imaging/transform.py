"""A smooth map from one image's pixels to another's, and images resampled through it.

Points are (x, y) in level-0 pixels, with the top-left corner of the image at (0, 0).
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline

from slidefree.imaging.image import Image, Level
from slidefree.imaging.resample import shrunk, to_dtype

BLOCK = 512  # Output pixels a side that are resampled at once.


def spline_basis(positions: np.ndarray, length: float, count: int) -> sparse.csr_array:
    """(N, count) weights of a uniform cubic B-spline over [0, length], which is held constant outside it."""
    knots = np.arange(-3, count + 1) / (count - 3)
    return sparse.csr_array(BSpline.design_matrix(np.clip(positions / length, 0, 1), knots, 3))


def spline_design(points: np.ndarray, shape: tuple[int, int], rows: int, columns: int) -> sparse.csr_array:
    """(N, rows * columns) weights of a control grid at (N, 2) points of an image of `shape`."""
    down, across = spline_basis(points[:, 1], shape[0], rows), spline_basis(points[:, 0], shape[1], columns)
    weights = down.data.reshape(-1, 4, 1) * across.data.reshape(-1, 1, 4)
    indices = down.indices.reshape(-1, 4, 1) * columns + across.indices.reshape(-1, 1, 4)
    starts = np.arange(len(points) + 1) * 16
    return sparse.csr_array((weights.ravel(), indices.ravel(), starts), shape=(len(points), rows * columns))


@dataclass(frozen=True)
class Transform:
    """moving = affine @ (fixed + spline(fixed), 1)."""

    affine: np.ndarray  # (2, 3)
    shape: tuple[int, int]  # Of the fixed image, which the spline spans.
    spline: np.ndarray = field(default_factory=lambda: np.zeros((4, 4, 2)))  # (rows, columns, xy) in fixed pixels.

    @property
    def scale(self) -> float:
        """Moving pixels per fixed pixel."""
        return math.sqrt(abs(np.linalg.det(self.affine[:, :2])))

    @property
    def mirrored(self) -> bool:
        return bool(np.linalg.det(self.affine[:, :2]) < 0)

    @property
    def rotation_degrees(self) -> float:
        """Of the moving image, clockwise on screen, after any mirroring from left to right."""
        (a, b), (c, d) = self.affine[:, :2] * (-1 if self.mirrored else 1, 1)
        return math.degrees(math.atan2(c - b, a + d))

    def displacement(self, points: np.ndarray) -> np.ndarray:
        return spline_design(points, self.shape, *self.spline.shape[:2]) @ self.spline.reshape(-1, 2)

    def undo_affine(self, points: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.affine[:, :2], (points - self.affine[:, 2]).T).T

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Where (N, 2) fixed points lie in the moving image."""
        points = np.asarray(points, float)
        return (points + self.displacement(points)) @ self.affine[:, :2].T + self.affine[:, 2]

    def inverse(self, points: np.ndarray) -> np.ndarray:
        """Where (N, 2) moving points lie in the fixed image."""
        target = found = self.undo_affine(np.asarray(points, float))
        for _ in range(30):  # Converges for any warp that does not fold the tissue.
            found = target - self.displacement(found)
        return found

    def on_grid(self, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        """The same as calling it on every (x, y), much faster: (2, len(ys), len(xs))."""
        rows, columns, _ = self.spline.shape
        down, across = spline_basis(ys, self.shape[0], rows), spline_basis(xs, self.shape[1], columns).toarray()
        x = down @ self.spline[..., 0] @ across.T + xs
        y = down @ self.spline[..., 1] @ across.T + ys[:, None]
        return np.stack([a * x + b * y + c for a, b, c in self.affine])

    def to_json(self) -> dict[str, Any]:
        return {
            "affine": self.affine.tolist(),
            "fixed_shape": list(self.shape),
            "spline": self.spline.round(4).tolist(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Transform":
        height, width = stored["fixed_shape"]
        return cls(np.array(stored["affine"], float), (height, width), np.array(stored["spline"], float))


def warped(moving: Image, transform: Transform, *, step: float = 1.0, fill: float | np.ndarray = 0) -> Image:
    """A lazy view of `moving` on the fixed image's grid, with pixels of `step` fixed pixels, antialiased."""
    height, width = (max(1, round(side / step)) for side in transform.shape)
    source = shrunk(moving, transform.scale * step, fill=fill) if transform.scale * step > 1.2 else moving
    zoom = np.array([source.width / moving.width, source.height / moving.height])[:, None, None]
    dtype = np.dtype(np.float32) if np.isnan(fill).any() else moving.dtype

    def block(z: int, ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
        places = transform.on_grid((ys + 0.5) * transform.shape[0] / height, (xs + 0.5) * transform.shape[1] / width)
        places = places * zoom - 0.5
        (left, top), (right, bottom) = np.floor(places.min((1, 2))) - 2, np.ceil(places.max((1, 2))) + 3
        pixels = source.read(int(top), int(left), int(bottom - top), int(right - left), z=z, fill=fill)
        if pixels.dtype not in (np.uint8, np.uint16):
            pixels = pixels.astype(np.float32, copy=False)
        x, y = (places[0] - left).astype(np.float32), (places[1] - top).astype(np.float32)
        parts = [pixels[..., c : c + 4] for c in range(0, moving.channels, 4)]  # OpenCV's limit.
        return to_dtype(np.dstack([cv2.remap(part, x, y, cv2.INTER_CUBIC) for part in parts]), dtype)

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        ys, xs = (np.split(np.r_[span], np.arange(BLOCK, span.stop - span.start, BLOCK)) for span in (rows, columns))
        return np.vstack([np.hstack([block(z, y, x) for x in xs]) for y in ys])

    mpp = None if moving.mpp is None else moving.mpp * transform.scale * step
    return replace(moving, levels=(Level(height, width, read),), dtype=dtype, alpha=False, mpp=mpp, origin=(0, 0))
