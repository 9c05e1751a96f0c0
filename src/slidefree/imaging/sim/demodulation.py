"""The in-focus layer from three frames of a shifted grating (Neil et al., 1997).

    I_k = I_wide + m I_focus cos(theta + phi_k)

The textbook root of summed squared differences assumes equal exposures and phases a third of a turn apart, and
leaves stripes where they are not. Here both are measured from the frames.
"""

import math

import cv2
import numpy as np
from scipy import fft

from slidefree.errors import InputError
from slidefree.imaging.registration.matching import peak

MIN_PERIODS = 4  # Across the field. Anything slower is shading.
CARRIER_PERIODS = 3  # The grating's phase is averaged over about so many periods.
RINGS = 24  # Bands of frequency up to the sampling limit, in which signal and noise are compared.
HARMONICS = 1, 2, 3, 6  # Of the stripes left by a grating that is not a pure sine.


def _smooth(plane: np.ndarray, sigma: float) -> np.ndarray:
    """A wide blur, on a smaller grid."""
    height, width = plane.shape[:2]
    factor = max(1.0, sigma / 3)
    small = cv2.resize(
        plane, (max(1, round(width / factor)), max(1, round(height / factor))), interpolation=cv2.INTER_AREA
    )
    return cv2.resize(cv2.GaussianBlur(small, (0, 0), sigma / factor), (width, height), interpolation=cv2.INTER_LINEAR)


def _planes(values: np.ndarray) -> np.ndarray:
    """A complex plane as two channels."""
    return np.dstack([values.real, values.imag])


def _grating(frames: np.ndarray, taper: np.ndarray) -> tuple[np.ndarray, float] | None:
    """The grating's angle at every pixel and its period in pixels, or None if the frames show none."""
    means = (frames * taper).sum((1, 2), keepdims=True)
    if not (means > 0).all():
        return None
    even = frames / means
    power = fft.fftshift(np.square(np.abs(fft.fft2((even - even.mean(0)) * taper))).sum(0))
    fy, fx = (fft.fftshift(fft.fftfreq(side)) for side in taper.shape)
    fast = np.hypot(fy[:, None] * len(fy), fx * len(fx)) >= MIN_PERIODS
    row, column = np.unravel_index((power * fast).argmax(), power.shape)
    if not power[row, column] > 50 * power[fast].mean():
        return None
    # Between the bins: under a Hann taper the peak's logarithm is close to a parabola.
    around = np.roll(power, (1 - row, 1 - column), (0, 1))[:3, :3] / power[row, column]
    dx, dy, _ = peak(np.log(around + 1e-12))
    down, across = float(fy[row] + dy / len(fy)), float(fx[column] + dx / len(fx))
    cycles = np.add.outer(down * np.arange(len(fy)), across * np.arange(len(fx)))
    return np.asarray(2 * math.pi * cycles, np.float32), 1 / math.hypot(down, across)


def _equalised(frames: np.ndarray, period: float) -> np.ndarray:
    """The frames at one exposure. A line is fitted, as a camera's offset does not follow the lamp."""
    margin = min(round(3 * period), min(frames.shape[1:]) // 4)
    wide = np.stack([_smooth(frame, period)[margin:-margin:2, margin:-margin:2].ravel() for frame in frames])
    level = wide.mean(1, keepdims=True)
    common, ratio = (wide - level).mean(0), level[:, 0] / level.mean()
    # On a featureless field the slope is unknown, and the ratio of the means serves.
    prior = len(common) * (0.01 * level.mean()) ** 2
    gain = ((wide - level) @ common + prior * ratio) / (common @ common + prior)
    return ((frames - level[..., None]) / gain[:, None, None] + level.mean()).astype(np.float32)


def _phases(frames: np.ndarray, carrier: np.ndarray, period: float) -> np.ndarray:
    """Each frame's phase. Their amplitudes at the grating's frequency lie on a circle, around the tissue's own."""
    local = [_smooth(_planes(frame * carrier), CARRIER_PERIODS * period) for frame in frames - frames.mean(0)]
    vectors = np.stack(local)[:, ::4, ::4].astype(np.float64).reshape(3, -1, 2) @ (1, 1j)
    a, b, c = np.linalg.eigh(vectors @ vectors.conj().T)[1][:, -1]
    w = (c - a) / (b - a)
    centre = a + (b - a) * (w - abs(w) ** 2) / (2j * w.imag)
    return np.angle(np.array([a, b, c]) - centre)


def _without_stripes(layer: np.ndarray, phase: np.ndarray, period: float) -> np.ndarray:
    """Divide out whatever still varies with the grating's phase."""
    smooth, ripple = _smooth(layer, period), np.ones_like(layer)
    detail = (layer - smooth) * smooth / (np.square(smooth).mean() + 1e-30)
    for harmonic in HARMONICS:
        wave = phase**harmonic
        # The tissue has detail at this frequency too, as much as at those nearby. Only an excess is a stripe.
        nearby = fft.fft2(cv2.resize(_planes(detail * wave.conj()), (12, 12), interpolation=cv2.INTER_AREA) @ (1, 1j))
        excess = max(0, 1 - 6 * np.median(np.abs(nearby) ** 2) / (abs(nearby[0, 0]) ** 2 + 1e-30))
        ripple += 2 * (np.complex64(excess * nearby[0, 0] / nearby.size) * wave).real
    return layer / ripple.clip(0.5)


def _without_noise(layer: np.ndarray, quadrature: np.ndarray) -> np.ndarray:
    """A Wiener filter, which leaves a clean image as it is. The haze's shot noise outlives the haze.

    What is a quarter turn out of phase with the grating holds no tissue, so it measures that noise.
    """
    spectrum = fft.dctn(layer, norm="ortho")
    noise = np.median(np.square(fft.dctn(quadrature, norm="ortho"))) / 0.455  # The median of chi-squared.
    radius = np.hypot(*np.meshgrid(*(np.arange(side) * RINGS / side for side in layer.shape), indexing="ij"))
    rings = radius.astype(int).ravel()
    power = np.bincount(rings, np.square(spectrum).ravel()) / np.bincount(rings).clip(1)
    gain = np.interp(radius, np.arange(len(power)) + 0.5, (1 - noise / (power + 1e-30)).clip(0))
    return fft.idctn(spectrum * gain.astype(np.float32), norm="ortho")


def section(frames: np.ndarray) -> np.ndarray | None:
    """m I_focus from (3, Y, X) frames of one channel, or None if they show no grating, as on empty glass."""
    frames = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
    taper = np.outer(*(np.hanning(side) for side in frames.shape[1:])).astype(np.float32)
    grating = _grating(frames, taper)
    if grating is None:
        return None
    angle, period = grating
    frames, carrier = _equalised(frames, period), np.exp(-1j * angle)
    phases = _phases(frames, carrier, period)
    mixing = np.column_stack([np.ones(3), np.cos(phases), -np.sin(phases)])
    if not np.linalg.cond(mixing) < 20:
        raise InputError("its three frames do not show three distinct phases of the grating")
    _, real, imaginary = np.linalg.inv(mixing)
    amplitude = np.tensordot((real + 1j * imaginary).astype(np.complex64), frames, 1)
    # Projecting on the local phase, in place of taking the magnitude, leaves no floor of rectified noise.
    slow = _smooth(_planes(amplitude * carrier), CARRIER_PERIODS * period)
    phase = np.exp(1j * np.arctan2(slow[..., 1], slow[..., 0])) / carrier
    amplitude *= phase.conj()
    return _without_noise(_without_stripes(amplitude.real, phase, period), amplitude.imag)
