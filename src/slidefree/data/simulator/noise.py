"""Smooth random fields that can be read at any place, so that a slide can be rendered a block at a time."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from scipy import fft

SIDE, LAYERS = 509, 24
GRAIN = 4.0  # Samples of the bank per feature.


@cache
def _bank() -> np.ndarray:
    """(LAYERS, SIDE, SIDE) periodic Gaussian noise of unit variance, smooth in each layer."""
    white = np.random.default_rng(0).standard_normal((LAYERS, SIDE, SIDE), np.float32)
    frequency = np.hypot(fft.fftfreq(SIDE)[:, None], fft.rfftfreq(SIDE))
    smooth = fft.irfft2(fft.rfft2(white) * np.exp(-2 * (np.pi * frequency * GRAIN / 2) ** 2), (SIDE, SIDE))
    return (smooth / smooth.std()).astype(np.float32)


@dataclass(frozen=True)
class Noise:
    """A 3D field of unit variance, whose features are about `size` across and `depth` deep."""

    size: float
    depth: float
    offset: tuple[float, float, float]

    @classmethod
    def draw(cls, rng: np.random.Generator, size: float, depth: float | None = None) -> "Noise":
        x, y, z = rng.uniform(0, SIDE, 3).tolist()
        return cls(size, depth or size, (x, y, z))

    def __call__(self, x: np.ndarray, y: np.ndarray, z: float = 0.0) -> np.ndarray:
        """Values at arrays of places of one shape, 1D or 2D."""
        layer, share = divmod(z / self.depth + self.offset[2], 1)
        before, after = (_bank()[int(layer + i) % LAYERS] for i in (0, 1))
        plane = cv2.addWeighted(before, np.cos(share * np.pi / 2), after, np.sin(share * np.pi / 2), 0)
        u, v = (np.asarray(a * (GRAIN / self.size) + b, np.float32) for a, b in zip((x, y), self.offset, strict=False))
        if u.ndim == 2:
            return cv2.remap(plane, u, v, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
        rows = (np.pad(a, (0, 1024 - len(u) % 1024)).reshape(-1, 1024) for a in (u, v))  # OpenCV limits a row's length.
        return cv2.remap(plane, *rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP).ravel()[: len(u)]
