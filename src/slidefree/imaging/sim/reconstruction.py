"""Raw fields to one sectioned image."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import cv2
import numpy as np

from slidefree.errors import InputError
from slidefree.imaging.image import Image
from slidefree.imaging.resample import to_dtype
from slidefree.imaging.scratch import scratch_array
from slidefree.imaging.sim.demodulation import section
from slidefree.imaging.sim.frames import RawField
from slidefree.imaging.sim.mosaic import Mosaic, estimate_shading, place_fields
from slidefree.parallel import map_ahead
from slidefree.progress import progress

MAX_SPREAD = 1000  # The mosaic's area over that of its fields. Beyond it, the positions' unit is surely wrong.


def _sectioned(field: RawField) -> np.ndarray:
    """(Y, X, C). A channel that shows no grating has nothing in focus."""
    frames = field.read()
    try:
        layers = [section(frames[..., c]) for c in range(frames.shape[3])]
    except InputError as error:
        raise InputError(f"{field.image.source}: {error}. Check the order of the frames.") from None
    return np.dstack([np.zeros(frames.shape[1:3], np.float32) if layer is None else layer for layer in layers])


def measured_shading(flat: Image, frame: Image) -> np.ndarray:
    """The (Y, X, C) illumination with mean one, from a picture or the three frames of an evenly glowing slide."""
    if (flat.height, flat.width) != (frame.height, frame.width) or flat.channels not in (1, frame.channels):
        raise InputError(f"{flat.source}: has shape {flat.shape}. Give --flat an image of one camera field.")
    light = np.atleast_3d(cv2.GaussianBlur(flat.volume().mean(0, dtype=np.float32), (0, 0), frame.width / 100))
    if not (light > 0).all():
        raise InputError(f"{flat.source}: is black in places. Give --flat an image of an evenly glowing slide.")
    return light / light.mean((0, 1))


@contextmanager
def reconstructed(
    fields: list[RawField], stage_px: np.ndarray, shading: np.ndarray | None
) -> Iterator[tuple[Image, np.ndarray]]:
    """The lazy mosaic, 16-bit for 16-bit frames and else float32, and the (N, 2) corners of its fields."""
    frame = fields[0].image
    size = np.array([frame.width, frame.height])
    spread = np.prod(np.ptp(stage_px, axis=0) / size + 1) / len(fields)
    if spread > MAX_SPREAD or (len(fields) > 1 and np.ptp(stage_px, axis=0).max() < 0.02 * size.min()):
        raise InputError(
            f"{frame.source}: the stage positions do not fit the fields' size. Check that they and --mpp are in µm."
        )
    shape = len(fields), frame.height, frame.width, frame.channels
    with scratch_array(shape, (1, 128, 128, frame.channels)) as layers:
        lit = False
        with progress("Sectioning", len(fields), "field") as advance:
            for index, layer in enumerate(map_ahead(_sectioned, fields)):
                layers[index], lit = layer, lit or bool(layer.any())
                advance(1)
        if not lit:
            raise InputError(f"{frame.source}: the frames show no shifting grating. Give raw three-phase frames.")
        corners = place_fields(layers, stage_px)
        level = Mosaic(layers, corners, estimate_shading(layers, corners) if shading is None else shading).level()
        dtype = np.dtype(np.uint16 if frame.dtype == np.uint16 else np.float32)
        mosaic = replace(
            frame, levels=(level,), dtype=dtype, depth=1, is_stack=False, z_step=None, alpha=False, rgb=False
        )
        yield mosaic.with_reader(lambda level, *box: to_dtype(level.read(*box), dtype)), corners
