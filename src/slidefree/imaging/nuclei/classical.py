"""2D nuclear masks from thresholds and shapes alone.

It is frozen, and a test pins it: stainers that it has scored must stay comparable.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage
from skimage.filters import threshold_li, threshold_otsu

from slidefree.imaging.nuclei.basins import peak_basins, without_specks
from slidefree.parallel import map_ahead

# In diameters: the blur, the widest gap in a rim, the thinnest nucleus, the halo, and the scale of the background.
SMOOTHING, GAP, THINNEST, HALO, BACKGROUND = 1 / 32, 1 / 8, 0.3, 1 / 26, 3
LEAST_HAEMATOXYLIN = 0.25  # Optical density. Without it, a stain with no nuclei would have its eosin split in two.
OF_OTSU, OF_SURROUNDINGS, NECK = 0.88, 0.4, 0.75
SAMPLE = 1 << 20  # Voxels that set the threshold.


def _sample(signal: np.ndarray) -> np.ndarray:
    """Thresholds are set once for the whole volume, so that an empty slice stays empty."""
    values = signal.ravel()[:: (signal.size // SAMPLE) | 1]
    return np.asarray(values.clip(max=np.percentile(values, 99.99)))  # Hot pixels.


def _stained(signal: np.ndarray, across: float) -> np.ndarray:
    """The threshold rises where the cytoplasm takes haematoxylin too."""
    for plane in signal:
        plane[:] = cv2.GaussianBlur(plane, None, across * SMOOTHING)
    values = _sample(signal)
    threshold = max(OF_OTSU * threshold_otsu(values), LEAST_HAEMATOXYLIN)

    def above(plane: np.ndarray) -> np.ndarray:
        around = cv2.GaussianBlur(plane.clip(max=1.7 * threshold), None, across * BACKGROUND / 4)
        return np.asarray(
            plane > np.maximum(threshold + OF_SURROUNDINGS * (around - values.mean()), LEAST_HAEMATOXYLIN)
        )

    return np.stack(list(map_ahead(above, signal)))


def _glowing(signal: np.ndarray, across: float) -> np.ndarray:
    noises, wide = [], np.ones((round(across * BACKGROUND) | 1,) * 2)
    for plane in signal:
        smooth = cv2.GaussianBlur(cv2.medianBlur(plane, 3), None, 2 * across * SMOOTHING)
        noises.append(np.median(np.abs(plane - smooth)[::3, ::3]))
        plane[:] = cv2.morphologyEx(smooth, cv2.MORPH_TOPHAT, wide)
    values = _sample(signal)
    median = np.median(values)
    # Otsu's loses dim nuclei beside bright ones, and Li's takes in a stack's haze, which the bulk of its voxels shows.
    haze = median + 6 * np.median(np.abs(values - median)) * (len(signal) > 1)
    return np.asarray(
        signal > max(threshold_li(values), min(haze, threshold_otsu(values)), median + 3 * np.median(noises))
    )


def classical_masks(signal: np.ndarray, spacing: Sequence[float], diameter: float, modality: str) -> np.ndarray:
    """(Z, Y, X) labels, numbered anew in each slice, from a `nuclear_signal`, which is overwritten."""
    across = diameter / spacing[-1]
    gap, thin = (
        cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (round(across * share) | 1,) * 2) for share in (GAP, THINNEST)
    )

    def segment(rough: np.ndarray) -> np.ndarray:
        # Pale centres are filled. Larger holes lie between nuclei, as a gland's lumen does.
        closed = cv2.morphologyEx(rough.view(np.uint8), cv2.MORPH_CLOSE, gap)
        _, holes, stats, _ = cv2.connectedComponentsWithStats(1 - closed, connectivity=4)
        filled = (holes == 0) | (stats[:, cv2.CC_STAT_AREA] < across**2)[holes]
        mask = cv2.morphologyEx(filled.view(np.uint8), cv2.MORPH_OPEN, thin)
        depth = cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE).clip(max=max(mask.shape))
        return without_specks(peak_basins(ndimage.gaussian_filter(depth, 1), depth > across * HALO, NECK), 1)

    return np.stack(list(map_ahead(segment, (_stained if modality == "he" else _glowing)(signal, across))))
