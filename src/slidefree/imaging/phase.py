"""How a phase microscope sees weak differences of refractive index, and that model fitted to a user's stacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import fft

from slidefree.imaging.optics import TISSUE_INDEX

BAND, RINGS = (0.1, 0.6), 16  # Lateral frequencies that are fitted, per µm. They span a nucleus and its rim.
MAX_LAG = 12.0  # µm.
WAVELENGTHS, ILLUMINATION_NAS = np.geomspace(0.25, 2, 40), np.geomspace(0.05, 1.2, 40)
LEAST_FIT, LEAST_REVERSAL = 0.9, 0.05


def defocus_transfer(frequency: np.ndarray, defocus: np.ndarray, wavelength: float, illumination: float) -> np.ndarray:
    """H(f, d) = 2 sin(pi lambda d f^2 / n) exp(-(pi NA_ill d f / n)^2 / 2), with lengths in µm.

    It is odd in the defocus d, so an object is bright on one side of focus and dark on the other.
    """
    wave = 2 * np.sin(np.pi * wavelength * defocus * frequency**2 / TISSUE_INDEX)
    return np.asarray(wave * np.exp(-0.5 * (np.pi * illumination * defocus * frequency / TISSUE_INDEX) ** 2))


def lateral_frequency(shape: tuple[int, ...], mpp: float) -> np.ndarray:
    return np.hypot(fft.fftfreq(shape[-2], mpp)[:, None], fft.rfftfreq(shape[-1], mpp))


def defocus_grid(length: int, z_step: float) -> np.ndarray:
    return (fft.fftfreq(length) * length * z_step)[:, None, None]


def through_focus(phase: np.ndarray, transfer: np.ndarray) -> np.ndarray:
    """sum_j IFFT2[H(f, z - z_j) FFT2 phase_j] of a (Z, h, w) volume, for H on a `defocus_grid` of 2 Z."""
    shape = len(transfer), *phase.shape[1:]
    spectrum = fft.rfftn(phase, shape) * fft.fft(transfer.astype(np.float32), axis=0)
    return np.asarray(fft.irfftn(spectrum, shape)[: len(phase)])


@dataclass(frozen=True)
class PhaseOptics:
    """Effective values, which need not be the instrument's own."""

    wavelength: float
    illumination: float  # Its numerical aperture.
    blur: float  # The sigma in µm by which the stacks are softer than the objects that they were fitted to.
    noise: float  # Its deviation, as a share of a stack's.
    fit: float  # The share of the stacks' correlation through focus that the model explains.

    def image(self, phase: np.ndarray, mpp: float, z_step: float) -> np.ndarray:
        """The contrast of a (Z, h, w) object, without noise."""
        frequency, defocus = lateral_frequency(phase.shape, mpp), defocus_grid(2 * len(phase), z_step)
        transfer = defocus_transfer(
            frequency.astype(np.float32), defocus.astype(np.float32), self.wavelength, self.illumination
        )
        return through_focus(phase - phase.mean(), transfer * np.exp(-2 * (np.pi * self.blur * frequency) ** 2))


def _covariance(volumes: Sequence[np.ndarray], mpp: float, lags: int) -> np.ndarray:
    """(lags, RINGS) between slices so many apart, in each ring of lateral frequency."""
    total, counts = np.zeros((lags, RINGS + 2)), np.zeros((lags, RINGS + 2))
    for volume in volumes:
        window = np.outer(*map(np.hanning, volume.shape[1:])).astype(np.float32)
        spectra = fft.rfft2((volume - volume.mean()) * window).reshape(len(volume), -1) / np.linalg.norm(window)
        rings = np.digitize(lateral_frequency(volume.shape, mpp).ravel(), np.linspace(*BAND, RINGS + 1))
        for lag in range(min(lags, len(volume))):
            products = (spectra[lag:] * spectra[: len(volume) - lag].conj()).real.sum(0)
            total[lag] += np.bincount(rings, products, RINGS + 2)
            counts[lag] += np.bincount(rings, minlength=RINGS + 2) * (len(volume) - lag)
    return (total / counts.clip(1))[:, 1:-1]


def _seen_covariance(stacks: Sequence[np.ndarray], mpp: float, z_step: float) -> np.ndarray:
    """Without lag 0, which holds the camera's noise."""
    return _covariance(stacks, mpp, min(int(MAX_LAG / z_step) + 1, min(map(len, stacks)) * 2 // 3))[1:]


def flips_through_focus(stacks: Sequence[np.ndarray], mpp: float, z_step: float) -> bool:
    """Whether fine detail turns into its negative a few slices on. In fluorescence it only fades."""
    if 2 * mpp * BAND[1] > 1 or len(seen := _seen_covariance(stacks, mpp, z_step)) < 3:
        return False
    fine = seen[:, RINGS // 2 :].sum(1)
    return bool(fine[0] > 0 and fine.min() < -LEAST_REVERSAL * fine[0])


def fit_optics(
    stacks: Sequence[np.ndarray], objects: Sequence[np.ndarray], mpp: float, z_step: float
) -> PhaseOptics | None:
    """The optics under which `objects`, which resemble the tissue, would correlate through focus as `stacks` do."""
    seen, depth = _seen_covariance(stacks, mpp, z_step), len(objects[0])
    own = _covariance(objects, mpp, depth) * np.linspace(1, 0, depth)[:, None]
    power = fft.fft(np.concatenate([own, np.zeros((2 * depth + 1, RINGS)), own[:0:-1]]), axis=0).real
    edges, defocus = np.linspace(*BAND, RINGS + 1), defocus_grid(4 * depth, z_step)[:, 0]
    frequency = (edges[1:] + edges[:-1]) / 2

    def explained(wavelength: float, illumination: float) -> tuple[float, float, float, np.ndarray]:
        transfer = fft.fft(defocus_transfer(frequency, defocus, wavelength, illumination), axis=0)
        model = fft.ifft(np.abs(transfer) ** 2 * power, axis=0).real[1 : len(seen) + 1]
        gains = ((model * seen).sum(0) / (model**2).sum(0).clip(1e-30)).clip(1e-30)  # Each ring has its own.
        missed = ((seen - gains * model) ** 2).sum(0) / (seen**2).sum(0).clip(1e-30)
        return float(1 - missed.mean()), float(wavelength), float(illumination), gains

    fits = (explained(*values) for values in product(WAVELENGTHS, ILLUMINATION_NAS))
    fit, wavelength, illumination, gains = max(fits, key=lambda each: each[0])
    blur = np.sqrt(max(-np.polyfit(frequency**2, np.log(gains), 1)[0], 0)) / (2 * np.pi)
    # A second difference along each axis leaves almost only noise, with 6^3 times its variance.
    rough = [np.diff(np.diff(np.diff(stack, 2, 0), 2, 1), 2, 2).std() / 6**1.5 / stack.std() for stack in stacks]
    return PhaseOptics(wavelength, illumination, float(blur), float(np.median(rough)), fit) if fit > LEAST_FIT else None
