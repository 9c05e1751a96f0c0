"""TIFF, OME-TIFF and ImageJ stacks: what their metadata means."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from slidefree.errors import InputError
from slidefree.imaging.image import RGB_NAMES, Image, Level
from slidefree.imaging.readers.arrays import guess_axes
from slidefree.imaging.readers.layout import UNNAMED, resolve_layout
from slidefree.imaging.readers.ome import SIDE_PICTURE, OmeMetadata, Spacing, parse_ome
from slidefree.imaging.readers.scanners import open_scan
from slidefree.imaging.readers.tiff_pixels import OpenTiff, SeriesPixels
from slidefree.imaging.readers.units import to_micrometres, with_spacing

RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}


def open_tiff(path: Path, axes: str | None) -> Image:
    with _damage_as_error():
        tiff = OpenTiff(tifffile.TiffFile(path))
        file = tiff.file
        direct_aperio = file.is_svs and file.pages.first.compression == COMPRESSION.JPEG
        if not direct_aperio and (file.is_svs or file.is_philips or file.is_bif or file.is_scn or file.is_ndpi):
            return open_scan(path, axes)
        series = _main_series(path, file)
    shape = series.shape
    stored = _stored_axes(path, file, series, axes)
    if "Z" in stored and shape[stored.index("Z")] == 1:  # OME and ImageJ always list a Z axis.
        stored = stored.replace("Z", UNNAMED)
    layout = resolve_layout(path, stored, shape, axes)
    levels = [level for level in series.levels if _same_planes(level, series)]
    pixels = [SeriesPixels(tiff, level, layout).level() for level in levels]

    key = series.keyframe
    ome = parse_ome(file.ome_metadata or "") if file.is_ome else OmeMetadata()
    spacing = (own or tagged for own, tagged in zip(ome.spacing, _tag_spacing(file, key), strict=True))
    colour = key.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) or "S" in (axes or "").upper()
    # Writers that are handed four 16-bit channels mark the fourth as alpha unasked.
    alpha = tuple(key.extrasamples[-1:]) in ((1,), (2,)) and (series.dtype == np.uint8 or _is_mask(pixels[-1]))
    image = layout.image(path, pixels, series.dtype, names=ome.names, colour=colour, alpha=alpha)
    if len(ome.names) == image.channels:
        image = replace(image, acquisition=ome.acquisition)
    if series.is_multifile:
        companions = {Path(page.parent.filehandle.path) for page in series if page is not None}
        image = replace(image, files=tuple(sorted(companions)))
    return with_spacing(image if file.is_imagej else _as_displayed(image, key), *spacing)


@contextmanager
def _damage_as_error() -> Iterator[None]:
    """tifffile only logs a broken chain of pages or missing planes, and would hand back a shorter stack."""
    damage: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        if re.search("invalid (page )?offset|corrupted|missing|failed to read|invalid or", record.getMessage()):
            damage.append(record.getMessage())
        return False

    tifffile.logger().addFilter(collect)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(collect)
    if damage:
        raise ValueError(re.sub(r"<tifffile[^>]*> ?", "", damage[0]))


def _main_series(path: Path, file: tifffile.TiffFile) -> Any:
    found = [series for series in file.series if not SIDE_PICTURE.search(series.name or "")] or file.series
    found = [found[0], *(series for series in found[1:] if not series.keyframe.is_reduced)]
    if len(found) == 1 or file.is_svs or file.is_lsm:
        return found[0]
    if not file.is_ome and all(len(series) == 1 and series.shape == found[0].shape for series in found):
        # A stack that was appended page by page.
        pages = [series.keyframe for series in found]
        return tifffile.TiffPageSeries(pages, (len(pages), *pages[0].shape), pages[0].dtype, "I" + pages[0].axes)
    raise InputError(f"{path}: holds {len(found)} separate images. Save each as a file of its own.")


def _stored_axes(path: Path, file: tifffile.TiffFile, series: Any, given: str | None) -> str:
    stored, shape = str(series.axes), series.shape
    bare_array = series.kind == "shaped" and "axes" not in (file.shaped_metadata or [{}])[0]
    if given is not None or not bare_array:
        return stored
    if "SYX" in stored and (count := shape[stored.index("SYX")]) > 1:
        raise InputError(
            f"{path}: holds {count} planes and does not tell whether they are slices or colours. "
            "Add --axes ZYX for slices, --axes CYX for channels or --axes SYX for RGB."
        )
    if series.keyframe.samplesperpixel == 1 and "C" in guess_axes(series.shape, series.dtype):
        raise InputError(
            f"{path}: a channels-last array of shape {series.shape} was saved as one page per row. "
            "Save it with channels first, or with planarconfig='contig'."
        )
    return stored


def _same_planes(level: Any, series: Any) -> bool:
    """Whether a reduced level keeps every slice and channel."""
    sizes = [dict(zip(each.axes, each.shape, strict=True)) | {"Y": 0, "X": 0} for each in (level, series)]
    return sizes[0] == sizes[1]


def _is_mask(level: Level) -> bool:
    """Whether the last sample takes only the two values that a mask of the scanned area does."""
    y = level.height // 2
    last = level.read(0, slice(y, y + 1), slice(0, level.width))[..., -1]
    return len(np.unique(last[last > 0])) <= 1


def _tag_spacing(file: tifffile.TiffFile, key: Any) -> Spacing:
    if file.is_svs:
        found = re.search(r"\|\s*MPP\s*=\s*([\d.,]+)", key.description)
        return to_micrometres(found and found[1].replace(",", "."), "um"), None, None
    if file.is_lsm:
        x, y, z = (to_micrometres((file.lsm_metadata or {}).get(f"VoxelSize{axis}"), "m") for axis in "XYZ")
        return x, y, z
    imagej = file.imagej_metadata or {}
    unit = imagej.get("unit") or RESOLUTION_UNITS.get(int(key.resolutionunit))

    def pitch(tag: str, unit: object) -> float | None:
        pixels, length = key.tags.valueof(tag, (0, 1))
        # The tag is a ratio of integers, which holds about seven digits of the pixel size.
        return to_micrometres(f"{length / pixels:.7g}", unit) if pixels else None

    z_step = to_micrometres(imagej.get("spacing"), imagej.get("zunit", unit))
    return pitch("XResolution", unit), pitch("YResolution", imagej.get("yunit", unit)), z_step


def _as_displayed(image: Image, key: Any) -> Image:
    """Apply a palette or an inverted scale. In ImageJ's files those are only a way of looking at the values."""
    if key.photometric == PHOTOMETRIC.PALETTE:
        palette = (key.colormap.T >> (8 if key.colormap.max() > 255 else 0)).astype(np.uint8)
        view = image.with_reader(lambda level, z, rows, columns: palette[level.read(z, rows, columns)[..., 0]])
        return replace(view, dtype=palette.dtype, channel_names=RGB_NAMES, rgb=True)
    if key.photometric == PHOTOMETRIC.MINISWHITE and image.dtype.kind == "u" and key.bitspersample > 1:
        white = 2**key.bitspersample - 1
        return image.with_reader(lambda level, z, rows, columns: white - level.read(z, rows, columns))
    plain = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
    if key.photometric not in plain and (key.photometric, key.compression) != (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG):
        raise InputError(f"{image.source}: its colours are stored as {key.photometric.name}. Save it as RGB or grey.")
    return image
