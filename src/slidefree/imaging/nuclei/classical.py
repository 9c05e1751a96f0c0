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

SMOOTHING, THINNEST, BACKGROUND = 1 / 16, 1 / 4, 3  # In diameters.
LEAST_HAEMATOXYLIN = 0.3  # Optical density. Without it, a stain with no nuclei would have its eosin split in two.
NECK = 0.75
SAMPLE = 1 << 20  # Voxels that set the threshold.


def _threshold(signal: np.ndarray, modality: str, noise: float) -> float:
    """One for the whole volume, so that an empty slice stays empty."""
    values = signal.ravel()[:: (signal.size // SAMPLE) | 1]
    values = values.clip(max=np.percentile(values, 99.99))  # Hot pixels.
    if not np.ptp(values):
        return float(max(values[0], LEAST_HAEMATOXYLIN * (modality == "he")))
    otsu, median = threshold_otsu(values), np.median(values)
    if modality == "he":
        return float(max(otsu, LEAST_HAEMATOXYLIN))
    # Otsu's loses dim nuclei beside bright ones, and Li's takes in a stack's haze, which the bulk of its voxels shows.
    haze = median + 6 * np.median(np.abs(values - median)) * (len(signal) > 1)
    return float(max(threshold_li(values), min(haze, otsu), median + 3 * noise))


def classical_masks(signal: np.ndarray, spacing: Sequence[float], diameter: float, modality: str) -> np.ndarray:
    """(Z, Y, X) labels, numbered anew in each slice, from a `nuclear_signal`, which is overwritten."""
    across = diameter / spacing[-1]
    thin, wide = (2 * round(across * share / 2) + 1 for share in (THINNEST, BACKGROUND))
    noises = []
    for plane in signal:
        smooth = cv2.GaussianBlur(plane if modality == "he" else cv2.medianBlur(plane, 3), None, across * SMOOTHING)
        noises.append(np.median(np.abs(plane - smooth)[::3, ::3]))
        plane[:] = smooth if modality == "he" else cv2.morphologyEx(smooth, cv2.MORPH_TOPHAT, np.ones((wide, wide)))
    threshold = _threshold(signal, modality, float(np.median(noises)))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (thin, thin))

    def segment(plane: np.ndarray) -> np.ndarray:
        # Pale centres are filled. Larger holes lie between nuclei, as a gland's lumen does.
        _, gaps, stats, _ = cv2.connectedComponentsWithStats((plane <= threshold).view(np.uint8), connectivity=4)
        filled = (gaps == 0) | (stats[:, cv2.CC_STAT_AREA] < across**2 / 2)[gaps]
        mask = cv2.morphologyEx(filled.view(np.uint8), cv2.MORPH_OPEN, disc)
        depth = cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE).clip(max=max(mask.shape))
        return without_specks(peak_basins(ndimage.gaussian_filter(depth, 1), mask > 0, NECK), 1)

    return np.stack(list(map_ahead(segment, signal)))
