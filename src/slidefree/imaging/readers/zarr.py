"""OME-Zarr, NGFF 0.4 and 0.5."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from slidefree.errors import InputError, require
from slidefree.imaging.image import RGB_NAMES, Image, Level
from slidefree.imaging.readers.chunks import ChunkCache
from slidefree.imaging.readers.layout import Layout, check_decoded_size, resolve_layout
from slidefree.imaging.readers.units import to_micrometres, with_spacing

AXIS_OF_TYPE = {"channel": "C", "time": "T"}


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in (".zgroup", ".zarray", "zarr.json"))


def _metadata(group: Any) -> dict[str, Any]:
    return dict(group.attrs.get("ome", group.attrs))  # NGFF 0.5 moved everything under "ome".


def open_zarr(path: Path, axes: str | None) -> Image:
    zarr = require("zarr", package="zarr", purpose=f"{path}: OME-Zarr")
    group = zarr.open(path, mode="r")
    if "bioformats2raw.layout" in _metadata(group) and "1" not in group:
        group = group["0"]
    metadata = _metadata(group)
    if "multiscales" not in metadata:
        raise InputError(f"{path}: is not one OME-Zarr image. If it holds several, give the folder of one.")
    pyramid = metadata["multiscales"][0]
    listed = [axis if isinstance(axis, dict) else {"name": axis} for axis in pyramid.get("axes", "tczyx")]
    stored = "".join(AXIS_OF_TYPE.get(axis.get("type", ""), axis["name"].upper()[0]) for axis in listed)
    arrays = [group[dataset["path"]] for dataset in pyramid["datasets"]]
    layout = resolve_layout(path, stored, arrays[0].shape, axes)
    for array in arrays:
        check_decoded_size(path, array.chunks, array.dtype.itemsize)

    def planes(array: Any) -> list[int]:
        return [size for axis, size in zip(layout.axes, array.shape, strict=True) if axis not in "YX"]

    levels = [_level(layout, array) for array in arrays if planes(array) == planes(arrays[0])]
    channels = metadata.get("omero", {}).get("channels", [])
    image = layout.image(path, levels, arrays[0].dtype, names=[channel.get("label") for channel in channels])
    image = replace(image, rgb=image.rgb or tuple(name.lower() for name in image.channel_names) == RGB_NAMES)

    steps = [1.0] * len(listed)
    for holder in (pyramid["datasets"][0], pyramid):
        for transform in holder.get("coordinateTransformations", []):
            if transform["type"] == "scale":
                steps = [step * factor for step, factor in zip(steps, transform["scale"], strict=True)]
    spacing = {a: to_micrometres(step, axis.get("unit")) for a, step, axis in zip(stored, steps, listed, strict=True)}
    return with_spacing(image, spacing.get("X"), spacing.get("Y"), spacing.get("Z"))


def _level(layout: Layout, array: Any) -> Level:
    direct = layout.level(array)
    chunk = array.chunks[layout.axes.index("Y")], array.chunks[layout.axes.index("X")]
    return ChunkCache(direct.height, direct.width, chunk, direct.read).level()
