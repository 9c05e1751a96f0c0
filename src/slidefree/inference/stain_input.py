"""A volume as the stainer sees it: at the model's pixel size, flattened and scaled, read a part at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from slidefree.errors import InputError
from slidefree.imaging import Image
from slidefree.imaging.image import Level
from slidefree.imaging.resample import shrunk
from slidefree.models import BitStainerImageProcessor
from slidefree.parallel import core_count, map_ahead

MAX_RESAMPLING = 16  # Beyond this ratio of pixel sizes, a unit is surely wrong.
BOX_SIDE, BOX_COUNT = 2048, 32  # A window is measured on so many boxes, which cover the whole of a usual stack.


def single_channel(image: Image) -> Image:
    """The one channel to stain. Grey that was saved as RGB counts as one."""
    if image.channels == 1:
        return image
    boxes = (image.read(y, x, height, width, z=z) for z, y, x, height, width in image.sample_boxes(BOX_SIDE, 8))
    if image.rgb and all((box == box[..., :1]).all() for box in boxes):
        return image.select_channels(0)
    raise InputError(
        f"{image.source}: has {image.channels} channels, and the stainer reads one. "
        f"Choose it with --channels from: {image.channel_listing()}."
    )


def _resampling_factor(image: Image, mpp: float | None) -> float:
    factor = 1.0 if mpp is None else mpp / image.require_mpp()
    if not 1 / MAX_RESAMPLING <= factor <= MAX_RESAMPLING:
        raise InputError(
            f"{image.source}: its pixels of {image.mpp:g} µm are more than {MAX_RESAMPLING} times off the model's "
            f"{mpp:g} µm. Check that --mpp is in µm, or use a model for this scale."
        )
    return factor


def _sampled(image: Image, read: Callable[..., np.ndarray]) -> Iterator[np.ndarray]:
    """`read(z, y, x, height, width)` on the boxes that a window is measured on."""
    return map_ahead(lambda box: read(*box), image.sample_boxes(BOX_SIDE, BOX_COUNT), workers=min(core_count(), 4))


def stainer_view(
    image: Image,
    processor: BitStainerImageProcessor,
    mpp: float | None,
    device: torch.device | None = None,
    fixed: np.ndarray | None = None,
) -> tuple[Image, list[float] | None]:
    """A lazy one-channel image in [0, 1] at `mpp`, and its window, unless each slice has its own."""
    factor = _resampling_factor(image, mpp)
    image = single_channel(image)
    ceiling = processor.measure_ceiling(_sampled(image, lambda z, *box: image.read(*box, z=z, fill=np.nan)))
    raw = shrunk(image.map(lambda pixels: processor.mark_saturated(pixels, ceiling), fill=np.nan), factor)

    def flattened(z: int, y: int, x: int, height: int, width: int) -> np.ndarray:
        top, left = max(y - processor.margin, 0), max(x - processor.margin, 0)
        bottom, right = min(y + height + processor.margin, raw.height), min(x + width + processor.margin, raw.width)
        flat = processor.flatten(raw.read(top, left, bottom - top, right - left, z=z)[..., 0], device)
        return flat[y - top :, x - left :][:height, :width]

    @lru_cache(maxsize=4)
    def window(z: int | None) -> np.ndarray:
        if z is None and fixed is not None:
            return fixed
        if z is None:
            return processor.measure_window(_sampled(raw, flattened))
        return processor.measure_window(_sampled(raw.select_slice(z), lambda _, *box: flattened(z, *box)))

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        flat = flattened(z, rows.start, columns.start, rows.stop - rows.start, columns.stop - columns.start)
        return processor.scale(flat, window(z if processor.per_slice else None))[..., None]

    view = replace(raw, levels=(Level(raw.height, raw.width, read),))
    return view, None if processor.per_slice else window(None).tolist()
