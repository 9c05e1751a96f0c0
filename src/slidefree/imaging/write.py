"""Pyramidal OME-TIFF and OME-Zarr, written band by band."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from slidefree.errors import InputError, require
from slidefree.imaging.image import RGB_NAMES, Image
from slidefree.imaging.resample import to_dtype
from slidefree.outputs import check_not_input, check_replaceable, staged_file
from slidefree.parallel import core_count
from slidefree.progress import progress
from slidefree.provenance import Record, is_current, parse_record

TILE = 256
TIFF_SUFFIXES, ZARR_SUFFIX = (".tif", ".tiff"), ".zarr"


@dataclass(frozen=True, kw_only=True)
class Grid:
    """All about an image but its pixels."""

    height: int
    width: int
    dtype: np.dtype
    channel_names: tuple[str, ...]
    rgb: bool = False
    depth: int = 1
    is_stack: bool = False
    mpp: float | None = None
    z_step: float | None = None
    labels: bool = False  # Its values are names, which the pyramid must not average.

    @classmethod
    def of(cls, image: Image, *, as_rgb: bool = False) -> "Grid":
        """The grid of `image`, for its own kind of pixels or for 8-bit RGB."""
        grid = cls(**{name: getattr(image, name) for name in cls.__dataclass_fields__ if name != "labels"})
        return replace(grid, dtype=np.dtype(np.uint8), channel_names=RGB_NAMES, rgb=True) if as_rgb else grid

    def level_shapes(self) -> list[tuple[int, int]]:
        """Halved in y and x, down to what a viewer shows at once."""
        shapes = [(self.height, self.width)]
        while max(shapes[-1]) > 2 * TILE:
            shapes.append((-(-shapes[-1][0] // 2), -(-shapes[-1][1] // 2)))
        return shapes


def stored_record(path: Path) -> Record | None:
    """The provenance in an image that slidefree wrote, else None."""
    try:
        if path.is_dir():
            return parse_record(json.dumps(json.loads((path / ".zattrs").read_bytes()).get("slidefree")))
        with tifffile.TiffFile(path) as file:
            return parse_record(ElementTree.fromstring(file.ome_metadata or "").findtext("{*}Image/{*}Description"))
    except (OSError, ValueError, ElementTree.ParseError):
        return None


def needs_writing(path: Path, request: Record, inputs: Sequence[Path]) -> bool:
    """Refuse an unfit output path, and tell whether it still lacks the answer to `request`.

    Without input files, as for an array, nothing shows that the input is unchanged.
    """
    if path.suffix.lower() not in (*TIFF_SUFFIXES, ZARR_SUFFIX):
        raise InputError(f"{path}: the output's name must end in .ome.tif or .ome.zarr.")
    check_not_input(path, inputs)
    stored = stored_record(path)
    check_replaceable(path, ours=stored is not None)
    return not (inputs and is_current(stored, request))


def write_bands(path: Path, grid: Grid, bands: Iterable[np.ndarray], record: Record) -> None:
    """Write (h, X, C) bands, which run down each slice in turn. The file appears whole or not at all."""
    with staged_file(path) as staged:
        write = _write_zarr if path.suffix.lower() == ZARR_SUFFIX else _write_tiff
        write(staged, grid, _pyramid_rows(grid, bands), record)


def collect_bands(grid: Grid, bands: Iterable[np.ndarray]) -> np.ndarray:
    """The same bands as one array: (Z, Y, X, C), less Z if it is no stack and C if it has one channel."""
    channels = len(grid.channel_names)
    rows, done = np.empty((grid.depth * grid.height, grid.width, channels), grid.dtype), 0
    for band in bands:
        rows[done : done + len(band)] = to_dtype(band, grid.dtype)
        done += len(band)
    return rows.reshape(*[grid.depth] * grid.is_stack, grid.height, grid.width, *[channels] * (channels > 1))


def write_image(path: Path, image: Image, record: Record, *, description: str | None = None) -> None:
    """With a `description`, it shows a progress bar."""

    def bands() -> Iterator[np.ndarray]:
        with progress(description, image.depth * image.height, "row") as advance:
            for band in image.bands():
                yield band
                advance(len(band))

    write_bands(path, Grid.of(image), bands(), record)


Rows = tuple[int, int, int, np.ndarray]  # level, z, y and up to TILE rows.


def _pyramid_rows(grid: Grid, bands: Iterable[np.ndarray]) -> Iterator[Rows]:
    """Regroup the bands into rows of tiles, for every level. The very last row given is one of level 0."""
    shapes = grid.level_shapes()
    held = [np.zeros((0, width, len(grid.channel_names)), grid.dtype) for _, width in shapes]
    written = [0] * len(shapes)

    def add(level: int, band: np.ndarray) -> Iterator[Rows]:
        held[level] = np.concatenate([held[level], band]) if len(held[level]) else band
        while True:
            z, y = divmod(written[level], shapes[level][0])
            count = min(TILE, shapes[level][0] - y)
            if len(held[level]) < count:
                return
            rows, held[level] = held[level][:count], held[level][count:]
            written[level] += count
            if level + 1 < len(shapes):
                yield from add(level + 1, rows[::2, ::2] if grid.labels else _halved(rows))
            yield level, z, y, rows

    for band in bands:
        yield from add(0, to_dtype(band, grid.dtype))
    if written[0] != grid.depth * grid.height:
        raise RuntimeError(f"Got {written[0]} of {grid.depth * grid.height} rows.")


def _halved(rows: np.ndarray) -> np.ndarray:
    even = np.pad(rows, [(0, len(rows) % 2), (0, rows.shape[1] % 2), (0, 0)], mode="edge")
    pairs = np.add(even[::2], even[1::2], dtype=np.uint16 if rows.dtype == np.uint8 else np.float32)
    sums = np.dstack([plane[:, ::2] + plane[:, 1::2] for plane in np.moveaxis(pairs, 2, 0)])
    # Both round halves to even. Whole numbers keep up with a GPU.
    return to_dtype((sums + 1 + (sums >> 2 & 1)) >> 2 if rows.dtype == np.uint8 else sums / 4, rows.dtype)


def _write_tiff(path: Path, grid: Grid, pyramid: Iterator[Rows], record: Record) -> None:
    shapes, channels = grid.level_shapes(), len(grid.channel_names)
    planes, samples = (1, channels) if grid.rgb else (channels, 1)

    # TIFF wants all of one plane, then the next, then the next level. What comes early waits on disk.
    def spool(level: int, plane: int) -> Path:
        return path.with_name(f"spool-{level}-{plane}")

    def cut(rows: np.ndarray) -> Iterator[np.ndarray]:
        return (rows[:, x : x + TILE] for x in range(0, rows.shape[1], TILE))

    def spooled(level: int, plane: int, z: int) -> Iterator[np.ndarray]:
        height, width = shapes[level]
        with spool(level, plane).open("rb") as file:
            file.seek(z * height * width * samples * grid.dtype.itemsize)
            for y in range(0, height, TILE):
                count = min(TILE, height - y) * width * samples
                yield from cut(np.fromfile(file, grid.dtype, count).reshape(-1, width, samples))

    def full_size() -> Iterator[np.ndarray]:
        for level, z, y, rows in pyramid:
            for plane in range(level == 0, planes):
                with spool(level, plane).open("ab") as file:
                    file.write(rows[..., plane : plane + samples].tobytes())
            if level == 0:
                yield from cut(rows[..., :samples])
                for plane in range(1, planes) if y + len(rows) == grid.height else ():
                    yield from spooled(0, plane, z)

    metadata: dict[str, Any] = {"axes": "ZYXS" if grid.rgb else "ZCYX", "Description": json.dumps(record)}
    for axis, step in zip("XYZ", (grid.mpp, grid.mpp, grid.z_step), strict=True):
        if step is not None:
            metadata |= {f"PhysicalSize{axis}": step, f"PhysicalSize{axis}Unit": "µm"}
    if not grid.rgb:
        metadata["Channel"] = {"Name": list(grid.channel_names)}

    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as writer:
        for level, (height, width) in enumerate(shapes):
            reduced = (t for z in range(grid.depth) for plane in range(planes) for t in spooled(level, plane, z))
            writer.write(
                reduced if level else full_size(),
                shape=(grid.depth, height, width, samples) if grid.rgb else (grid.depth, planes, height, width),
                dtype=grid.dtype,
                photometric="rgb" if grid.rgb else "minisblack",
                tile=(TILE, TILE),
                compression="zlib",
                compressionargs={"level": 1},
                predictor=grid.dtype.kind != "f",
                maxworkers=core_count(),
                buffersize=16 << 20,
                resolution=(1e4 / grid.mpp / 2**level,) * 2 if grid.mpp else None,
                resolutionunit="centimeter" if grid.mpp else None,
                subifds=None if level else len(shapes) - 1,
                subfiletype=int(level > 0),
                metadata=None if level else metadata,
            )


def _write_zarr(path: Path, grid: Grid, pyramid: Iterator[Rows], record: Record) -> None:
    """NGFF 0.4, which QuPath reads. It demands Zarr format 2, and channels before slices."""
    zarr = require("zarr", package="zarr", purpose=f"{path.name}: OME-Zarr")
    group = zarr.open_group(path, mode="w", zarr_format=2)
    shapes, channels = grid.level_shapes(), len(grid.channel_names)
    arrays = [
        group.create_array(
            str(level),
            shape=(channels, *[grid.depth] * grid.is_stack, *shape),
            chunks=(1, *[1] * grid.is_stack, TILE, 4 * TILE),
            dtype=grid.dtype,
            fill_value=0,
            compressors={"id": "blosc", "cname": "zstd", "clevel": 1, "shuffle": 1},
            chunk_key_encoding={"name": "v2", "separator": "/"},
        )
        for level, shape in enumerate(shapes)
    ]
    low, high = np.inf, -np.inf
    for level, z, y, rows in pyramid:
        arrays[level][(slice(None), *[z] * grid.is_stack, slice(y, y + len(rows)))] = rows.transpose(2, 0, 1)
        if level == len(shapes) - 1:
            low, high = np.fmin(low, np.nanmin(rows)), np.fmax(high, np.nanmax(rows))
    low, high = (0.0, 255.0) if grid.dtype == np.uint8 else (float(low), float(high))

    steps = ({"z": grid.z_step} if grid.is_stack else {}) | {"y": grid.mpp, "x": grid.mpp}
    axes = [{"name": a, "type": "space"} | ({"unit": "micrometer"} if step else {}) for a, step in steps.items()]

    def dataset(level: int) -> dict[str, Any]:
        scale = [1.0, *((step or 1.0) * (1 if axis == "z" else 2**level) for axis, step in steps.items())]
        return {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": scale}]}

    colours = ("FF0000", "00FF00", "0000FF") if channels > 1 else ("FFFFFF",)
    window = {"min": low, "max": high, "start": low, "end": high}
    group.attrs.update(
        multiscales=[
            {
                "version": "0.4",
                "name": path.name,
                "axes": [{"name": "c", "type": "channel"}, *axes],
                "datasets": [dataset(level) for level in range(len(shapes))],
            }
        ],
        omero={
            "channels": [
                {"label": name, "color": colours[i % len(colours)], "window": window, "active": True}
                for i, name in enumerate(grid.channel_names)
            ]
        },
        slidefree=record,
    )
