"""Zeiss CZI and Nikon ND2, through the libraries of the `microscopes` extra."""

import weakref
from pathlib import Path
from threading import Lock
from xml.etree import ElementTree

import numpy as np

from slidefree.errors import InputError, require
from slidefree.imaging.image import Image
from slidefree.imaging.readers.chunks import ChunkCache
from slidefree.imaging.readers.layout import resolve_layout
from slidefree.imaging.readers.units import to_micrometres, with_spacing

CZI_CHUNK = 2048, 2048  # About a camera frame, the unit in which a CZI mosaic is compressed.


def open_czi(path: Path, axes: str | None) -> Image:
    """CZI always names its axes, so `axes` is not needed."""
    czi = require("pylibCZIrw.czi", package="pylibCZIrw", purpose=f"{path}: CZI")
    file = czi.CziReader(str(path))
    bounds, box = file.total_bounding_box_no_pyramid, file.total_bounding_rectangle_no_pyramid
    sizes = {axis: stop - start for axis, (start, stop) in bounds.items() if axis not in "YX"}
    if others := [axis for axis, size in sizes.items() if axis not in "ZC" and size > 1]:
        raise InputError(f"{path}: has a {others[0]} axis besides slices and channels. Export one position of it.")
    scenes = list(file.scenes_bounding_rectangle_no_pyramid.values())
    if len(scenes) > 1:
        raise InputError(f"{path}: holds {len(scenes)} scenes. Split them into files of their own.")

    def decode(z: int, rows: slice, columns: slice) -> np.ndarray:
        region = box.x + columns.start, box.y + rows.start, columns.stop - columns.start, rows.stop - rows.start
        first = {axis: bounds[axis][0] for axis in sizes}
        planes = [first | {"Z": first["Z"] + z, "C": channel} for channel in range(*bounds["C"])]
        # Colour is stored as BGR. The gaps of a bright-field mosaic are glass, so white.
        blank = (1.0, 1.0, 1.0) if colour else (0.0, 0.0, 0.0)
        return np.concatenate([file.read(region, plane, background_pixel=blank)[..., ::-1] for plane in planes], 2)

    colour = file.get_channel_pixel_type(bounds["C"][0]).startswith("Bgr")
    shape = sizes["Z"], sizes["C"], box.h, box.w, 3 if colour else 1
    layout = resolve_layout(path, "ZCYXS" if sizes["Z"] > 1 else "QCYXS", shape, None)
    cache = ChunkCache(box.h, box.w, CZI_CHUNK, decode)
    weakref.finalize(cache, file.close)
    metadata = ElementTree.fromstring(file.raw_metadata)
    names = [channel.get("Name") for channel in metadata.findall(".//Information/Image/Dimensions/Channels/Channel")]
    image = layout.image(path, [cache.level()], decode(0, slice(0, 1), slice(0, 1)).dtype, names=names)
    lengths = (metadata.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "XYZ")
    return with_spacing(image, *(to_micrometres(length, "m") for length in lengths))


def open_nd2(path: Path, axes: str | None) -> Image:
    nd2 = require("nd2", package="nd2", purpose=f"{path}: ND2")
    file = nd2.ND2File(path)
    stored = "".join(file.sizes)
    if file.sizes.get("P", 1) > 1:
        raise InputError(f"{path}: holds {file.sizes['P']} stage positions. Split them into files of their own.")
    layout = resolve_layout(path, stored, file.shape, axes)
    direct, lock = layout.level(file.to_dask()), Lock()

    def decode(z: int, rows: slice, columns: slice) -> np.ndarray:
        with lock:
            return direct.read(z, rows, columns)

    cache = ChunkCache(direct.height, direct.width, (direct.height, direct.width), decode)
    weakref.finalize(cache, file.close)
    channels = file.metadata.channels or []
    image = layout.image(path, [cache.level()], file.dtype, names=[each.channel.name for each in channels])
    if not channels:
        return image
    # `voxel_size` reports 1 µm for an axis that was never calibrated.
    volume = channels[0].volume
    steps = zip(volume.axesCalibration, volume.axesCalibrated, strict=True)
    return with_spacing(image, *(to_micrometres(step, "um") if known else None for step, known in steps))
