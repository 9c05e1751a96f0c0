"""Slide scanners' own formats, through OpenSlide."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.errors import require
from slidefree.imaging.image import Image, Level
from slidefree.imaging.readers.chunks import ChunkCache
from slidefree.imaging.readers.layout import resolve_layout
from slidefree.imaging.readers.units import to_micrometres, with_spacing

CHUNK_SIDE = 512


def open_scan(path: Path, axes: str | None) -> Image:
    """A scan is one RGBA plane, so it has no axes to relabel."""
    openslide = require("openslide", package="openslide-python openslide-bin", purpose=f"{path}: this format")
    slide = openslide.OpenSlide(path)
    width, height = slide.dimensions
    layout = resolve_layout(path, "YXS", (height, width, 4), None)
    image = layout.image(path, [_level(slide, index) for index in range(slide.level_count)], np.dtype(np.uint8))
    x, y = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
    # MIRAX keeps its pixels in a folder beside the file.
    image = replace(image, origin=(x, y), files=(path.with_suffix(""),) if path.suffix.lower() == ".mrxs" else ())
    return with_spacing(image, *(to_micrometres(slide.properties.get(f"openslide.mpp-{axis}"), "um") for axis in "xy"))


def _level(slide: Any, index: int) -> Level:
    width, height = slide.level_dimensions[index]
    downsample = slide.level_downsamples[index]

    def chunk_side(axis: str) -> int:
        stored = min(int(slide.properties.get(f"openslide.level[{index}].tile-{axis}", CHUNK_SIDE)), 4096)
        return stored * math.ceil(CHUNK_SIDE / stored)

    def decode(z: int, rows: slice, columns: slice) -> np.ndarray:
        corner = round(columns.start * downsample), round(rows.start * downsample)
        return np.asarray(slide.read_region(corner, index, (columns.stop - columns.start, rows.stop - rows.start)))

    return ChunkCache(height, width, (chunk_side("height"), chunk_side("width")), decode).level()
