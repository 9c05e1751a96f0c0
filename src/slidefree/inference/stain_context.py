"""A view's neighbouring slices, as more channels."""

import math
import tempfile
import threading
from dataclasses import replace
from functools import lru_cache

import numpy as np

from slidefree.imaging import Image
from slidefree.imaging.image import Level
from slidefree.models import BitStainerImageProcessor

MAX_REMEMBERED = 256  # Slices. Each holds a file open.


def focus_skew(view: Image, processor: BitStainerImageProcessor) -> float:
    """`processor.focus_skew` on a few places of the middle slice."""
    around, middle = with_context(view, processor), view.depth // 2
    boxes = (around.read(y, x, h, w, z=middle) for _, y, x, h, w in view.select_slice(middle).sample_boxes(256, 8))
    return processor.focus_skew(np.concatenate([box[..., 1:].reshape(-1, box.shape[-1] - 1) for box in boxes]))


def runs_backwards(view: Image, processor: BitStainerImageProcessor) -> bool:
    return bool(processor.focus_sign) and view.depth > 1 and processor.runs_backwards(focus_skew(view, processor))


def with_context(view: Image, processor: BitStainerImageProcessor, *, backwards: bool = False) -> Image:
    """Channel 0 is the slice itself, and the others lie at the processor's offsets from it."""
    if not processor.context_offsets:
        return view
    z_step = (view.require_z_step() if view.depth > 1 else 1.0) * (-1 if backwards else 1)

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        planes = processor.neighbours(lambda at: view.levels[0].read(at, rows, columns)[..., 0], z, view.depth, z_step)
        return np.moveaxis(np.stack([view.levels[0].read(z, rows, columns)[..., 0], *planes], dtype=np.float32), 0, -1)

    names = "0", *(f"{offset:+g} µm" for offset in processor.context_offsets)
    levels = (Level(view.height, view.width, read),)
    return replace(view, levels=levels, channel_names=names, dtype=np.dtype(np.float32))


def remembered(view: Image, processor: BitStainerImageProcessor) -> Image:
    """For a pass from top to bottom. Each slice is preprocessed once, and waits on disk while it is a neighbour."""
    if not processor.context_offsets or view.depth == 1:
        return view
    span, lock = math.ceil(np.ptp(processor.context_offsets) / view.require_z_step()), threading.Lock()

    @lru_cache(maxsize=min(span + 6, MAX_REMEMBERED))
    def plane(z: int) -> np.ndarray:
        with tempfile.TemporaryFile() as file:
            file.writelines(band.tobytes() for band in view.select_slice(z).bands(2048))
            file.flush()
            return np.memmap(file, view.dtype, "r", shape=(view.height, view.width, 1))

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        with lock:
            return np.asarray(plane(z)[rows, columns])

    return replace(view, levels=(Level(view.height, view.width, read),))
