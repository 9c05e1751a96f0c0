"""Where the tissue is, on a bright or a dark background."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from scipy import ndimage

from slidefree.errors import check_choice
from slidefree.imaging.image import Image
from slidefree.imaging.resample import shrunk
from slidefree.intensity import MODALITIES, apply_window, full_scale_window, percentile_window

OVERVIEW_MPP = 8.0  # About one nucleus per pixel.
OVERVIEW_SIDES = 128, 2048
MIN_FACTOR = 3.0  # Averaging at least so many pixels each way tells faint tissue from noise.
GAP_UM = 40.0  # Narrower gaps, between fibres or nuclei, belong to the tissue.
SPECK_UM2 = 1000.0  # Smaller islands are dust.
BLACK = 0.08  # Of full scale: a bright-field pixel this dark was left by a warp, or is a marker's ink.


@dataclass(frozen=True)
class Tissue:
    mask: np.ndarray  # (h, w) bool, over the whole image.
    overview: np.ndarray  # (h, w, C) float32 in the image's units, NaN where nothing was scanned.
    modality: str
    background: np.ndarray  # (C,) what an empty area looks like.

    @cached_property
    def level(self) -> np.ndarray:
        """(C,) how far typical tissue is from the background."""
        return np.abs(np.median(self.overview[self.mask], axis=0) - self.background).clip(1e-12)

    def picture(self) -> np.ndarray:
        """The overview as (h, w, 3) uint8."""
        return displayed(np.where(np.isnan(self.overview), self.background, self.overview), self.modality)


def displayed(pixels: np.ndarray, modality: str, window: np.ndarray | None = None) -> np.ndarray:
    """(h, w, C) pixels as uint8 RGB, with a gamma that shows dim fluorescence. By default they set their own window."""
    if window is not None:
        scaled = apply_window(pixels, window) ** (1 if modality == "he" else 0.7)
    elif modality == "he":
        scaled = apply_window(pixels, full_scale_window(pixels))
    else:
        scaled = apply_window(pixels, percentile_window(pixels, (0.1, 99.8), joint=pixels.shape[-1] == 3)) ** 0.7
    if scaled.shape[-1] == 2:
        scaled = scaled[..., [0, 1, 0]]  # Magenta and green.
    elif scaled.shape[-1] != 3:
        scaled = scaled.max(-1, keepdims=True).repeat(3, -1)
    return np.rint(scaled * 255).astype(np.uint8)


def detect_tissue(image: Image, modality: str | None = None) -> Tissue:
    """Find the tissue of a 2D image. Without `modality`, a bright background means H&E."""
    if modality is not None:
        check_choice("modality", modality, MODALITIES)
    side, mpp = max(image.height, image.width), image.require_mpp()
    factor = max(MIN_FACTOR, side / np.clip(side * mpp / OVERVIEW_MPP, *OVERVIEW_SIDES))
    overview = shrunk(image, factor, fill=np.nan).plane()
    valid = np.isfinite(overview).all(-1)
    if not valid.any():
        return Tissue(valid, overview, modality or "fluorescence", np.zeros(image.channels))
    known = np.where(valid[..., None], overview, np.median(overview[valid], axis=0))
    white = 255.0 if image.dtype == np.uint8 else full_scale_window(known)[1, 0]
    relative = known / np.float32(white)
    coloured = image.channels == 3 and bool(np.ptp(relative, axis=-1).max() > 0.02)
    modality = modality or ("he" if _is_bright_field(relative, valid, coloured, image.rgb) else "fluorescence")
    noise = _pixel_noise(image)

    if modality == "he" and coloured:
        mask, glass = _stained(relative, valid, noise.max() / white / factor)
        background = glass * white
    else:
        sign = -1 if modality == "he" else 1
        if modality == "he":
            valid &= ~ndimage.binary_dilation(relative.max(-1) < BLACK / 4)
        mask, floor = _above_background(sign * known, valid, noise, factor)
        background = sign * floor
    return Tissue(_tidied(mask & valid, mpp * factor) & valid, overview, modality, background)


def filled(mask: np.ndarray, area: float) -> np.ndarray:
    """The mask with its holes of under `area` pixels closed. What reaches the image's border is no hole."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(np.pad(~mask, 1, constant_values=True).astype(np.uint8))
    inner = labels[1:-1, 1:-1]
    return np.asarray(mask | ((stats[:, cv2.CC_STAT_AREA] < area)[inner] & (inner != labels[0, 0])))


def _roughness(grey: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))


def _is_bright_field(relative: np.ndarray, valid: np.ndarray, coloured: bool, rgb: bool) -> bool:
    lit = valid & (relative.max(-1) > BLACK / 4) if coloured else valid
    if not lit.any():
        return False
    # Stains on glass let some of every colour through, while a dye glows in one.
    pale = bool(np.percentile(relative.min(-1)[lit], 60) > 0.25)
    if (coloured and rgb) or not pale:
        return pale
    # With no colour to go by: on glass the smoothest places are the brightest, and little is black.
    grey = relative.mean(-1)
    values, roughness = grey[lit], _roughness(grey)[lit]
    smooth = np.median(values[roughness <= np.percentile(roughness, 15)])
    darkest, brightest = np.percentile(values, (1, 99))
    if np.ptp(values) < 0.05 * smooth:  # A blank field.
        return bool(smooth > 0.7)
    return bool(darkest > 0.15 * smooth and brightest - smooth < 0.2 * (smooth - values.min()))


def _stained(relative: np.ndarray, valid: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Pixels that absorb some colours more than others, compared with the glass. Also the glass's colour."""
    brightest, darkest = relative.max(-1), relative.min(-1)
    lit = valid & (brightest > BLACK)
    # Glass is smooth and may be tinted, but never pink or strongly coloured. Pure white may be padding.
    unstained = (relative[..., 0] < 1.11 * relative[..., 1]) & (darkest > 0.7 * brightest)
    glass = lit & unstained & (_roughness(relative.mean(-1)) < 0.03) & (darkest < 0.99)
    colour = np.median(relative[glass], axis=0) if glass.mean() > 0.01 else np.ones(3, np.float32)
    transmitted = ndimage.uniform_filter(np.where(lit[..., None], relative / colour, 1), (3, 3, 1))
    return lit & (transmitted.min(-1) < 0.93) & (np.ptp(transmitted, axis=-1) > max(0.04, 2.5 * noise)), colour


def _pixel_noise(image: Image) -> np.ndarray:
    """The (C,) standard deviation of single pixels, from the calmest of a few patches."""
    spreads = []
    for _, y, x, height, width in image.sample_boxes(64, 24):
        patch = image.read(y, x, height, width, fill=np.nan)
        if min(height, width) >= 8 and np.isfinite(patch).all():
            spreads.append(np.diff(np.diff(patch, axis=0), axis=1).std((0, 1)) / 2)
    return np.percentile(spreads, 20, axis=0) if spreads else np.zeros(image.channels)


def _above_background(
    pixels: np.ndarray, valid: np.ndarray, noise: np.ndarray, factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pixels where any channel rises clear of its floor and of its noise. Also the (C,) floors."""
    mask, floors = np.zeros(valid.shape, bool), np.zeros(len(noise))
    for c, sigma in enumerate(noise if valid.any() else []):
        floors[c] = np.percentile(pixels[..., c][valid], 3)
        signal = np.where(valid, pixels[..., c] - floors[c], 0)
        # Averaging divides the noise by about 1.5 times the factor, and the floor sits two deviations low.
        least = max(sigma * max(1, 7 / (1.5 * factor)), 1e-5 * abs(floors[c]))
        clear = signal > least
        if not clear.any():
            continue
        unsaturated = clear & ~ndimage.binary_dilation(signal > 0.999 * signal.max(), iterations=2)
        bright = np.percentile(signal[unsaturated if unsaturated.any() else clear], 90)
        mask |= signal > max(least, 0.1 * bright)
    return mask, floors


def _tidied(mask: np.ndarray, mpp: float) -> np.ndarray:
    gap = int(np.clip(round(GAP_UM / mpp / 2), 1, 12)) * 2 + 1
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (gap, gap))
    # Padded with its own edge, or the gap between the tissue and the image's border would close too.
    padded = np.pad(mask.astype(np.uint8), gap, mode="edge")
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, disc)[gap:-gap, gap:-gap]
    _, labels, stats, _ = cv2.connectedComponentsWithStats(closed)
    speck = max(5.0, min(SPECK_UM2 / mpp**2, mask.size / 200))
    return (stats[:, cv2.CC_STAT_AREA] >= speck)[labels] & (closed > 0)
