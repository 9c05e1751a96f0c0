"""Two fluorescence channels in the colours of H&E, by the Beer-Lambert law."""

import re
from dataclasses import replace

import numpy as np

from slidefree.errors import InputError
from slidefree.imaging.image import RGB_NAMES, Image, Level
from slidefree.intensity import apply_window, percentile_window

# Optical density in red, green and blue at the top of each channel's window: the colours of haematoxylin and eosin.
ABSORPTION = np.array([[1.75, 2.2, 0.85], [0.1, 0.85, 0.4]], np.float32)
PERCENTILES = 1.0, 99.5
NUCLEAR_DYE = re.compile(r"nucl|dapi|hoechst|draq|to-?pro|syto|sybr|propidium|acridine|^pi$", re.IGNORECASE)


def nuclear_channels(image: Image) -> list[int]:
    """Those whose names show a nuclear dye."""
    return [i for i, name in enumerate(image.channel_names) if NUCLEAR_DYE.search(name)]


def nuclear_first(image: Image) -> Image:
    """Two channels, in the order that their names show, or else as stored."""
    if image.channels != 2:
        raise InputError(
            f"{image.source}: has {image.channels} channel(s), and colouring needs a nuclear and a cytoplasm one. "
            f"Give the second's file with --cytoplasm, or choose with --channels from: {image.channel_listing()}."
        )
    return image.select_channels([1, 0]) if nuclear_channels(image) == [1] else image


def side_by_side(nuclear: Image, cytoplasm: Image) -> Image:
    """Two one-channel images as the channels of one."""
    for image in (nuclear, cytoplasm):
        if image.shape != nuclear.shape or image.channels != 1:
            raise InputError(f"{image.source}: has shape {image.shape}. Give two one-channel images of one size.")

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        return np.dstack([image.levels[0].read(z, rows, columns)[..., :1] for image in (nuclear, cytoplasm)])

    return replace(
        nuclear,
        levels=(Level(nuclear.height, nuclear.width, read),),
        dtype=np.result_type(nuclear.dtype, cytoplasm.dtype),
        channel_names=("nuclear", "cytoplasm"),
        alpha=False,
        files=nuclear.files + cytoplasm.files,
    )


def transmitted(dyes: np.ndarray, absorption: np.ndarray) -> np.ndarray:
    """(..., 3) light from 0 to 1, behind (..., 2) amounts of two dyes with (2, 3) optical densities."""
    return np.asarray(np.exp(-dyes @ absorption))


def colorized(image: Image, strengths: tuple[float, float]) -> tuple[Image, np.ndarray]:
    """A lazy RGB view of a (nuclear, cytoplasm) image, and the (2, 2) window that scales all its slices alike."""
    boxes = (image.read(y, x, height, width, z=z) for z, y, x, height, width in image.sample_boxes(256, 64))
    window = percentile_window(np.concatenate([box.reshape(-1, 2) for box in boxes]), PERCENTILES)
    absorption = ABSORPTION * np.array(strengths, np.float32)[:, None]
    view = image.map(lambda pixels: np.rint(255 * transmitted(apply_window(pixels, window), absorption)))
    return replace(view, dtype=np.dtype(np.uint8), channel_names=RGB_NAMES, rgb=True), window
