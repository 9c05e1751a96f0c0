"""Four ways of imaging a specimen. They are stand-ins from textbook optics, not models of any one instrument."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import signal

from slidefree.data.simulator.anatomy import Specimen
from slidefree.data.simulator.noise import Noise
from slidefree.data.simulator.patients import Patient
from slidefree.data.simulator.section import Field, Section, cut_section
from slidefree.imaging.optics import widefield_psf
from slidefree.imaging.phase import defocus_grid, defocus_transfer, lateral_frequency, through_focus

CHANNELS = ("nuclear", "cytoplasm")
NA, ILLUMINATION_NA = 0.8, 0.3
BIT_WAVELENGTH, EMISSION_WAVELENGTHS = 0.66, (0.46, 0.55)
CAMERA_OFFSET, READ_NOISE = 100.0, 2.0  # In counts, and in photons.
GRATING_PERIOD, MODULATION = 6.3, 0.7


def _blurred(planes: np.ndarray, sigma_px: float) -> np.ndarray:
    return cv2.GaussianBlur(planes, (0, 0), sigma_px)


def _dyes(section: Section, patient: Patient) -> np.ndarray:
    """(h, w, 2) fluorescence of the nuclear and the cytoplasm dye."""
    nuclear, cytoplasm = (
        float(patient.dye_uptake[0]) * section.chromatin,
        float(patient.dye_uptake[1]) * section.protein,
    )
    return np.dstack([nuclear + patient.bleed * cytoplasm, cytoplasm])


def _camera(photons: np.ndarray, gain: float, rng: np.random.Generator) -> np.ndarray:
    """Shot and read noise, as one Gaussian, in 16-bit counts."""
    photons = np.maximum(photons, 0, dtype=np.float32)
    noisy = photons + np.sqrt(photons + READ_NOISE**2) * rng.standard_normal(photons.shape, np.float32)
    return np.rint(noisy * gain + CAMERA_OFFSET).clip(0, 65535).astype(np.uint16)


def brightfield_he(section: Section, patient: Patient, mpp: float, rng: np.random.Generator) -> np.ndarray:
    """(h, w, 3) uint8 by the Beer-Lambert law."""
    density = cv2.transform(np.dstack([section.chromatin, section.protein]), patient.stains.T.astype(np.float32))
    light = _blurred(np.exp(-density), 0.3 / mpp) * patient.glass.astype(np.float32)
    return np.rint(light + 1.2 * rng.standard_normal((*light.shape[:2], 1), np.float32)).clip(0, 255).astype(np.uint8)


def sim_light(specimen: Specimen, field: Field) -> tuple[np.ndarray, np.ndarray]:
    """The (h, w, 2) light of the in-focus layer at depth 0, and the haze of the tissue behind it."""
    patient = specimen.patient
    sharp = _dyes(cut_section(specimen, field, 0), patient)
    # Fresh tissue is not flat: where it lifts off the glass it is dimmer and softer.
    lift = field.enlarged(np.tanh(specimen.fields["surface"](*field.places(4))) / 2 + 0.5)[..., None]
    focus = (1 - lift) * _blurred(sharp, patient.blur / field.mpp) + 0.6 * lift * _blurred(
        sharp, 1.8 * patient.blur / field.mpp
    )
    small = cv2.resize(sharp, None, fx=1 / 4, fy=1 / 4, interpolation=cv2.INTER_AREA)
    haze = (_blurred(small, 0.7 / field.mpp) + _blurred(small, 2 / field.mpp)) * (patient.haze / 2)
    return focus, field.enlarged(haze)


def sim_frames(
    light: tuple[np.ndarray, np.ndarray],
    field: Field,
    patient: Patient,
    vignette: np.ndarray,
    rng: np.random.Generator,
    *,
    errors: float,
) -> np.ndarray:
    """(3, h, w, 2) raw frames. The grating is sharp only in focus. `errors` scales those of phase and exposure."""
    (x, y), (focus, haze) = field.places(), light
    angle = (2 * np.pi / GRATING_PERIOD) * (0.98 * x + 0.2 * y)
    frames = []
    for k in range(3):
        phase, exposure = 2 * np.pi * k / 3 + errors * (0, 0.15, -0.1)[k], 1 + errors * (0, 0.05, -0.04)[k]
        lit = haze + focus * (1 + MODULATION * np.cos(angle + phase))[..., None]
        frames.append(_camera(lit * (vignette[..., None] * (exposure * patient.photons)), patient.gain, rng))
    return np.stack(frames)


def widefield(
    sections: Sequence[Section], patient: Patient, mpp: float, z_step: float, rng: np.random.Generator
) -> np.ndarray:
    """(Z, h, w, 2) fluorescence, in which every plane also holds the blurred light of the others."""
    dyes = np.stack([_dyes(section, patient) for section in sections])
    channels = []
    for c, wavelength in enumerate(EMISSION_WAVELENGTHS):
        psf = widefield_psf(na=NA, wavelength=wavelength, mpp=mpp, z_step=z_step, depth=len(sections))
        channels.append(signal.fftconvolve(dyes[..., c], psf, "same"))
    return _camera(np.stack(channels, -1) * 2 * patient.photons, patient.gain, rng)


def phase_contrast(index: np.ndarray, mpp: float, z_step: float) -> np.ndarray:
    """The (Z, h, w) relative change of intensity that weak differences of refractive index cause."""
    frequency, defocus = lateral_frequency(index.shape, mpp), defocus_grid(2 * len(index), z_step)
    transfer = defocus_transfer(frequency, defocus, BIT_WAVELENGTH, ILLUMINATION_NA) * (
        frequency <= NA / BIT_WAVELENGTH
    )
    return through_focus(index * np.float32(2 * np.pi * z_step / BIT_WAVELENGTH), transfer)


def bit(
    sections: Sequence[Section], field: Field, patient: Patient, z_step: float, rng: np.random.Generator
) -> np.ndarray:
    """(Z, h, w) back-illumination phase contrast, on an uneven background that fades with depth."""
    index = np.stack([patient.nuclear_index * (s.chromatin + 0.3 * s.protein) for s in sections])
    index = np.stack([_blurred(plane, 0.3 / field.mpp) for plane in index])
    backscatter, places = Noise.draw(rng, 90, 60), field.places()
    light = np.stack([np.exp(0.12 * backscatter(*places, z * z_step) - z * z_step / 120) for z in range(len(sections))])
    # The phase is not always weak; saturating the contrast keeps the intensity positive.
    contrast = np.tanh(phase_contrast(index, field.mpp, z_step))
    return _camera(light * (1 + contrast) * 8 * patient.photons, patient.gain / 4, rng)
