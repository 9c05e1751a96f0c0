"""Point-spread functions of a widefield microscope. Lengths are in µm."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import fft

from slidefree.errors import InputError
from slidefree.imaging.image import Image

TISSUE_INDEX = 1.35
MAX_HALF_WIDTH = 48  # Pixels. Haze from farther away is nearly flat.


def widefield_psf(
    *, na: float, wavelength: float, mpp: float, z_step: float, depth: int, index: float = TISSUE_INDEX
) -> np.ndarray:
    """A centred, odd-sized (Z, Y, X) PSF that sums to one, for a stack of `depth` slices.

        h(x, y, z) = |IFFT2[P(f) exp(2 pi i z sqrt((n / lambda)^2 - f^2))]|^2,   P = 1 for f <= NA / lambda

    Unlike a Gaussian, every plane of it holds the same energy, which is the haze to be removed.
    """
    axial_sigma = 0.75 * index * wavelength / na**2
    half_depth = min(depth - 1, math.ceil(max(6 * axial_sigma, 6.0) / z_step))
    cone = half_depth * z_step * math.tan(math.asin(min(na / index, 0.95))) + 2 * wavelength / na
    half_width = min(math.ceil(cone / mpp), MAX_HALF_WIDTH)
    # Computed on a grid that holds the whole pupil and the whole cone, then summed over each camera pixel.
    fine = math.ceil(mpp * 4 * na / wavelength) | 1
    half_field = max(half_width, math.ceil(1.5 * cone / mpp))
    side = 2 * half_field + 1
    frequency = np.hypot(*np.meshgrid(*[fft.fftfreq(side * fine, mpp / fine)] * 2))
    pupil, axial = frequency <= na / wavelength, np.sqrt(((index / wavelength) ** 2 - frequency**2).clip(0))
    planes = []
    for z in np.arange(half_depth + 1) * z_step:
        intensity = np.abs(fft.fftshift(fft.ifft2(pupil * np.exp(2j * np.pi * z * axial)))) ** 2
        kept = slice(half_field - half_width, half_field + half_width + 1)
        planes.append(intensity.reshape(side, fine, side, fine).sum((1, 3))[kept, kept])
    psf = np.stack(planes[:0:-1] + planes)
    return (psf / psf.sum()).astype(np.float32)


def channel_psfs(
    image: Image, *, na: float | None, wavelength: float | str | Sequence[float] | None, index: float
) -> list[np.ndarray]:
    """A PSF for each channel, from the values given or else from those that the file records."""
    na = na or image.acquisition.na
    try:
        given = wavelength.split(",") if isinstance(wavelength, str) else wavelength
        lengths = np.array(image.acquisition.wavelengths if given is None else given, float).ravel()
    except ValueError:
        raise InputError(f"--wavelength is {wavelength!r}; give numbers, such as 0.46 or 460,550.") from None
    if na is None or not lengths.size or np.isnan(lengths).any():
        raise InputError(
            f"{image.source}: the objective's aperture or the emission wavelength is not recorded. "
            "Give them, for example --na 0.8 --wavelength 0.46, or give a measured --psf."
        )
    lengths = np.where(lengths > 100, lengths / 1000, lengths)
    if len(lengths) not in (1, image.channels) or not ((lengths > 0.2) & (lengths < 2)).all():
        raise InputError(
            f"--wavelength is {wavelength}; give one of 0.2 to 2 µm, or one for each of the {image.channels} channels."
        )
    if na >= index:
        raise InputError(f"--na is {na}, and light in a medium of index {index} cannot exceed that. Raise --index.")
    spacing = {"mpp": image.require_mpp(), "z_step": image.require_z_step() if image.depth > 1 else 1.0}
    return [
        widefield_psf(na=na, wavelength=length, depth=image.depth, index=index, **spacing)
        for length in np.broadcast_to(lengths, image.channels).tolist()
    ]
