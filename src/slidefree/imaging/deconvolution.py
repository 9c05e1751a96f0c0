"""Richardson-Lucy deconvolution in 3D."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from scipy import fft

from slidefree.errors import InputError
from slidefree.imaging.image import Image
from slidefree.imaging.tiling import blend_axis
from slidefree.parallel import core_count

BLOCK = 64, 512, 512  # Voxels of output at a time, at least.


def measured_psf(beads: np.ndarray, source: str) -> np.ndarray:
    """A (Z, Y, X) image of one bead as a PSF: without its background, centred on its peak, and summing to one."""
    light = np.nan_to_num(beads.astype(np.float32))
    light = (light - np.median(light[:, [0, -1]][:, :, [0, -1]])).clip(0)
    if not light.any():
        raise InputError(f"{source}: shows no bead. Give --psf a stack with one bright point.")
    peak = np.unravel_index(light.argmax(), light.shape)
    halves = [max(at, size - 1 - at) for at, size in zip(peak, light.shape, strict=True)]
    light = np.pad(
        light, [(half - at, half - (size - 1 - at)) for half, at, size in zip(halves, peak, light.shape, strict=True)]
    )
    return light / light.sum()


def richardson_lucy(blurred: np.ndarray, psf: np.ndarray, iterations: int) -> np.ndarray:
    """x <- x (h' * (y / (h * x))), from the mean, with the (Z, Y, X) volume mirrored at its borders."""
    halves = [size // 2 for size in psf.shape]
    shape = [fft.next_fast_len(size + 2 * half, real=True) for size, half in zip(blurred.shape, halves, strict=True)]
    padding = [(half, full - size - half) for half, full, size in zip(halves, shape, blurred.shape, strict=True)]
    observed = np.pad(np.nan_to_num(blurred.astype(np.float32), posinf=0).clip(0), padding, mode="reflect")
    centred = np.roll(
        np.pad(psf, [(0, full - size) for full, size in zip(shape, psf.shape, strict=True)]),
        np.negative(halves),
        (0, 1, 2),
    )
    estimate = np.full(shape, observed.mean(), np.float32)
    floor = np.float32(1e-6 * observed.mean() + 1e-30)  # Above the FFT's rounding, which can go below zero.

    def convolved(volume: np.ndarray, transfer: np.ndarray) -> np.ndarray:
        spectrum = fft.rfftn(volume)
        spectrum *= transfer
        # In two steps, as irfftn would copy the spectrum first.
        return fft.irfft(fft.ifft2(spectrum, axes=(0, 1), overwrite_x=True), shape[2], overwrite_x=True)

    with fft.set_workers(core_count()):
        forward = fft.rfftn(centred.astype(np.float32))
        backward = forward.conj()
        for _ in range(iterations):
            ratio = convolved(estimate, forward)
            np.divide(observed, np.maximum(ratio, floor, out=ratio), out=ratio)
            estimate *= convolved(ratio, backward)
    return estimate[tuple(slice(half, half + size) for half, size in zip(halves, blurred.shape, strict=True))].clip(0)


def plan_blocks(image: Image, psf_shape: Sequence[int]) -> list[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """For each block, the voxels to read and those to keep. A whole PSF of context lies around what is kept."""
    axes = []
    for length, block, context in zip((image.depth, image.height, image.width), BLOCK, psf_shape, strict=True):
        overlap = 2 * context
        size = max(block, overlap) + overlap
        read = blend_axis(length, size, min_overlap=overlap / size)
        cuts = [0, *((a + read.size + b) // 2 for a, b in zip(read.starts, read.starts[1:], strict=False)), length]
        axes.append(
            [(slice(start, start + read.size), slice(cuts[i], cuts[i + 1])) for i, start in enumerate(read.starts)]
        )
    return [tuple(zip(*spans, strict=True)) for spans in product(*axes)]


def deconvolve_block(
    image: Image,
    psfs: Sequence[np.ndarray],
    read: tuple[slice, ...],
    keep: tuple[slice, ...],
    *,
    iterations: int,
    offset: float,
) -> Iterator[np.ndarray]:
    """The kept (z, y, x) voxels of each channel."""
    zs, ys, xs = read
    volume = np.stack(
        [image.read(ys.start, xs.start, ys.stop - ys.start, xs.stop - xs.start, z=z) for z in range(zs.start, zs.stop)]
    )
    kept = tuple(
        slice(inner.start - outer.start, inner.stop - outer.start) for inner, outer in zip(keep, read, strict=True)
    )
    for c, psf in enumerate(psfs):
        yield richardson_lucy(volume[..., c] - np.float32(offset), psf, iterations)[kept]
