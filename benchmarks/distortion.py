"""A known random distortion, made without slidefree's own transforms."""

import cv2
import numpy as np
from scipy import ndimage

from slidefree.imaging import open_image
from slidefree.imaging.tissue import detect_tissue
from slidefree.imaging.transform import Transform


def distort(image: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A square image turned, perhaps flipped, scaled by 0.7 to 1.4 and warped by 3 px RMS. Also each pixel's origin."""
    rng = np.random.default_rng(seed)
    angle, scale, flip = rng.uniform(0, 2 * np.pi), np.exp(rng.uniform(np.log(0.7), np.log(1.4))), rng.choice([1, -1])
    side = int(1.1 * scale * len(image))
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * (flip, 1) / scale
    warp = ndimage.gaussian_filter(rng.normal(size=(side, side, 2)), (60 * scale, 60 * scale, 0))
    centres = np.dstack(np.meshgrid(np.arange(side), np.arange(side))) + 0.5
    origins = (centres - side / 2) @ linear.T + len(image) / 2 + 3 * warp / warp.std()
    corners = [(0, 0, 0), (255, 255, 255)][seed % 2]
    return cv2.remap(image, np.float32(origins - 0.5), None, cv2.INTER_CUBIC, borderValue=corners), origins


def tissue_points(image: np.ndarray) -> np.ndarray:
    """(N, 2) whole (x, y) pixels on the tissue of a core at 2 µm."""
    mask = detect_tissue(open_image(image, mpp=2)).mask
    return ((np.argwhere(mask)[:, ::-1] + 0.5) * len(image) / len(mask)).astype(int)


def errors_px(found: Transform, moving: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Over the tissue, the distance in fixed pixels between where a point is put and where it came from."""
    points = tissue_points(moving)
    return np.linalg.norm(found.inverse(points + 0.5) - origins[points[:, 1], points[:, 0]], axis=1)
