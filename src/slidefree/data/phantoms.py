"""Simulated 3D tissue from the user's own 2D H&E, and how their phase microscope would show it.

Imaged so, each of its slices is a pair of phase input and H&E, although no real pair exists.
"""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy import ndimage
from skimage.color import hed_from_rgb

from slidefree.imaging.colorize import ABSORPTION
from slidefree.imaging.nuclei.classical import classical_masks
from slidefree.imaging.nuclei.signal import haematoxylin
from slidefree.imaging.phase import PhaseOptics

DEPTH, MARGIN = 48.0, 12.0  # µm. The margins hold tissue whose light reaches into the part that is kept.
DRIFT, JITTER = 0.5, 2.0  # At most how far, in µm, the tissue slants for each µm of depth, and a nucleus strays.
TOUCH = 0.02  # The share of a nucleus that may lie in others.
GRAIN = 0.6  # µm.
ATTEMPTS = 100  # To place a nucleus, for each one of the picture.


@dataclass(frozen=True)
class _Nucleus:
    cutout: np.ndarray  # (h, w, 4): optical density times the mask, and the mask.
    centre: np.ndarray  # (x, y) in the cutout.
    place: np.ndarray  # (x, y) in the picture.
    radius: float  # Of the largest disc that fits inside, in pixels.

    def section(self, scale: float, angle: float, reach: int) -> np.ndarray:
        matrix = cv2.getRotationMatrix2D(self.centre.tolist(), angle, scale)
        matrix[:, 2] += reach - self.centre
        return cv2.warpAffine(self.cutout, matrix, (2 * reach, 2 * reach))


def optical_density(rgb: np.ndarray) -> np.ndarray:
    return np.asarray(-np.log(np.maximum(rgb, 1 / 64)), np.float32)


def nuclei_in(rgb: np.ndarray, mpp: float, diameter: float) -> np.ndarray:
    """The (h, w) labels of an H&E picture in [0, 1]."""
    return np.asarray(classical_masks(haematoxylin(rgb[None]), (1, mpp, mpp), diameter, "he")[0])


def stain_colours(density: np.ndarray, nuclear: np.ndarray) -> np.ndarray:
    """(2, 3): the (..., 3) optical density of the nuclei, and of strongly stained other tissue."""
    if not 0 < nuclear.mean() < 1:
        return ABSORPTION
    return np.stack([np.median(density[nuclear], 0), np.percentile(density[~nuclear], 90, 0)], dtype=np.float32)


def _cut_out(density: np.ndarray, labels: np.ndarray, across: float) -> list[_Nucleus]:
    """The whole nuclei. Small sections are the caps of nuclei, and are left out."""
    nuclei = []
    for number, box in enumerate(ndimage.find_objects(labels), 1):
        if box is None or any(s.start == 0 or s.stop == side for s, side in zip(box, labels.shape, strict=True)):
            continue
        mask = np.pad(labels[box] == number, 1)
        if mask.sum() > 0.15 * across**2 and max(mask.shape) < 2.2 * across:
            centre = np.mean(np.nonzero(mask), 1)[::-1]
            cutout = np.dstack([np.pad(density[box], ((1, 1), (1, 1), (0, 0))), np.ones(mask.shape)]) * mask[..., None]
            corner = np.array([box[1].start, box[0].start]) - 1
            radius = float(ndimage.distance_transform_edt(mask).max())
            nuclei.append(_Nucleus(cutout.astype(np.float32), centre, corner + centre, radius))
    return nuclei


def _without_nuclei(density: np.ndarray, labels: np.ndarray, across: float) -> np.ndarray:
    hole = ndimage.binary_dilation(labels > 0, iterations=max(1, round(across / 6)))[..., None]
    near, far = (cv2.GaussianBlur(np.dstack([density, np.ones_like(hole)]) * ~hole, None, across / n) for n in (5, 1))
    around = near + 1e-3 * far
    return np.where(hole, around[..., :3] / around[..., 3:].clip(1e-12), density)


def grow_phantom(
    rgb: np.ndarray, mpp: float, z_step: float, diameter: float, colours: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(Z, S, S, 3) optical density in these `stain_colours`, from an (S, S, 3) H&E picture in [0, 1].

    What lies between the nuclei is drawn out in depth, at a slant. Copies of each nucleus become spheroids near its
    place at random depths, until they are as dense as in the picture or, more often, no more fit.
    """
    side, depth, across = len(rgb), round(DEPTH / z_step), diameter / mpp
    density, labels = optical_density(rgb), nuclei_in(rgb, mpp, diameter)
    own = stain_colours(density, labels > 0)
    if (labels > 0).mean() > 0.01 and np.linalg.cond(own) < 30:  # No phase image shows a slide's shade of pink.
        density = (density + density @ np.linalg.pinv(own) @ (colours - own)).clip(0)
    slant = cv2.resize(rng.standard_normal((4, 4, 2), np.float32), (side, side), interpolation=cv2.INTER_CUBIC)
    slant *= DRIFT * rng.uniform(0.1, 1) * z_step / mpp
    places, ground = np.indices((side, side), np.float32).T, _without_nuclei(density, labels, across)
    slices = [
        cv2.remap(ground, places + slant * (z - depth / 2), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        for z in range(depth)
    ]
    reach, nuclei = round(1.4 * across), _cut_out(density, labels, across)
    volume = np.pad(np.stack(slices), ((0, 0), (reach, reach), (reach, reach), (0, 0)))
    taken, room = np.zeros(volume.shape[:3], bool), np.count_nonzero(labels) * depth * rng.uniform(1, 1.6)
    # A picture does not show how chromatin changes in depth, and it must, or it would give no clue to the focus.
    grain = ndimage.gaussian_filter(
        rng.standard_normal((depth, 2 * reach, 2 * reach, 1), np.float32), (GRAIN / z_step, GRAIN / mpp, GRAIN / mpp, 0)
    )
    grain = np.exp(grain * (rng.uniform(0.05, 0.2) / grain.std()))
    for _ in range(ATTEMPTS * len(nuclei)):
        nucleus, middle, scale = nuclei[rng.integers(len(nuclei))], rng.uniform(0, depth), rng.uniform(0.9, 1.2)
        half = nucleus.radius * scale * rng.uniform(0.85, 1.25) * mpp / z_step
        zs = np.flatnonzero(np.abs(np.arange(depth) - middle) < 0.97 * half)
        shift = rng.normal(0, JITTER / mpp, 2) - slant[tuple(nucleus.place[::-1].astype(int))] * (middle - depth / 2)
        x, y = (nucleus.place + shift).astype(int)
        if not (len(zs) and 0 <= min(x, y) <= max(x, y) < side) or taken[zs, y + reach, x + reach].any():
            continue
        box, angle = np.s_[zs[0] : zs[-1] + 1, y : y + 2 * reach, x : x + 2 * reach], rng.normal(0, 15)
        body = np.stack([nucleus.section(scale * np.sqrt(1 - ((z - middle) / half) ** 2), angle, reach) for z in zs])
        if (taken[box] & (inside := body[..., 3] > 0.5)).sum() <= TOUCH * inside.sum():
            volume[box] = volume[box] * (1 - body[..., 3:]) + body[..., :3] * np.rot90(
                grain[box[0]], int(rng.integers(4)), (1, 2)
            )
            taken[box] |= inside
            if (room := room - inside.sum()) < 0:
                break
    return volume[:, reach:-reach, reach:-reach]


def refraction(phantom: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The phase of a phantom: its haematoxylin and some of its eosin, as nobody knows how much."""
    stains = (phantom @ hed_from_rgb[:, :2].astype(np.float32)).clip(0)
    return np.asarray(stains[..., 0] + np.float32(np.exp(rng.uniform(np.log(0.2), np.log(2)))) * stains[..., 1])


def image_phantom(
    phantom: np.ndarray, optics: PhaseOptics, mpp: float, z_step: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A raw (Z, S, S) stack and its (Z, S, S, 3) H&E in [0, 1]. The optics vary, as their fit is not exact."""
    wavelength, illumination, blur, noise = np.exp(rng.normal(0, (0.12, 0.12, 0.2, 0.35))).tolist()
    varied = replace(
        optics,
        wavelength=optics.wavelength * wavelength,
        illumination=optics.illumination * illumination,
        blur=optics.blur * blur,
    )
    kept = slice(round(MARGIN / z_step), -round(MARGIN / z_step))
    contrast = varied.image(refraction(phantom, rng), mpp, z_step)[kept]
    # Strong phase saturates, at some five to twenty deviations.
    contrast = np.tanh(contrast / np.float32(max(contrast.std(), 1e-9) * rng.uniform(5, 20)))
    contrast += contrast.std() * optics.noise * noise * rng.standard_normal(contrast.shape, np.float32)
    return 2 + contrast, np.exp(-phantom[kept])
