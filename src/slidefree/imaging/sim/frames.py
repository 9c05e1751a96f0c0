"""Finding the three frames and the stage position of each field in what an instrument saved."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from slidefree.errors import InputError
from slidefree.imaging import Image, ImageSource, image_id, open_image
from slidefree.imaging.readers import images_in, is_zarr
from slidefree.tables import read_table

POSITIONS = "positions.csv"


@dataclass(frozen=True)
class RawField:
    names: tuple[str, ...]  # What a table of positions may call it.
    image: Image  # Describes a frame; its pixels are not kept.
    read: Callable[[], np.ndarray]  # (3, Y, X, C)


def _open(source: ImageSource, axes: str | None) -> Image:
    """Phases get saved as slices, time points or colour planes. Here they can only be phases."""
    try:
        return open_image(source, axes=axes)
    except InputError:
        for meaning in () if axes else ("ZYX", "ZCYX"):
            with suppress(InputError):
                return open_image(source, axes=meaning)
        raise


def _described(image: Image) -> Image:
    """Without its reader, so that a thousand fields do not hold a thousand files open."""
    return replace(image, levels=(replace(image.levels[0], read=lambda *_: np.zeros(0)),))


def _fields_in(source: ImageSource, axes: str | None) -> list[RawField]:
    """The fields of one file: every three slices, or else the three channels of each slice."""
    image = _described(_open(source, axes))
    in_channels = image.channels == 3 and image.depth != 3
    if not in_channels and image.depth % 3:
        raise InputError(f"{image.source}: has {image.depth} frame(s), not three per field. Check the file and --axes.")

    def read(index: int) -> np.ndarray:
        opened = _open(source, axes)
        if in_channels:
            return opened.plane(index).transpose(2, 0, 1)[..., None]
        return np.stack([opened.plane(3 * index + k) for k in range(3)])

    count = image.depth if in_channels else image.depth // 3
    frame = replace(image, channel_names=("channel 0",), rgb=False) if in_channels else image
    return [RawField((image_id(image.source),) * (count == 1), frame, partial(read, i)) for i in range(count)]


def find_fields(source: ImageSource, axes: str | None) -> list[RawField]:
    """The fields of a file, of a folder with a file per field, or of a folder with a file per frame."""
    if not isinstance(source, Path) or not source.is_dir() or is_zarr(source):
        return _fields_in(source, axes)
    files = sorted(
        images_in(source), key=lambda file: [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", file.name)]
    )
    if not files:
        raise InputError(f"{source}: holds no images. Give the folder with the raw frames.")
    first = _open(files[0], axes)
    if first.depth > 1 or first.channels == 3:
        fields = [field for file in files for field in _fields_in(file, axes)]
    elif len(files) % 3:
        raise InputError(f"{source}: holds {len(files)} frames, not three per field. Restore the missing ones.")
    else:

        def read(three: list[Path]) -> np.ndarray:
            return np.stack([open_image(file).plane() for file in three])

        triples = [files[i : i + 3] for i in range(0, len(files), 3)]
        fields = [
            RawField(tuple(map(image_id, three)), _described(open_image(three[0])), partial(read, three))
            for three in triples
        ]
    for field in fields:
        if field.image.shape[-2:] != fields[0].image.shape[-2:] or field.image.channels != fields[0].image.channels:
            raise InputError(
                f"{field.image.source}: differs in shape from {files[0].name}. Keep only raw frames there."
            )
    return fields


def stage_positions(fields: list[RawField], table: Path | None) -> np.ndarray:
    """(N, 2) µm, from a table with `x_um`, `y_um` and optionally `file`, or else from the files' OME metadata."""
    if table is None:
        recorded = [field.image.acquisition.stage for field in fields]
        if len(fields) > 1 and (None in recorded or len(set(recorded)) < len(fields)):
            raise InputError(
                f"{fields[0].image.source}: no stage positions are recorded for its {len(fields)} fields. "
                f"Give --positions, or put {POSITIONS} beside the frames, with the columns file, x_um and y_um."
            )
        return np.array([place or (0, 0) for place in recorded], float)
    rows = read_table(table, ["x_um", "y_um"])
    if any(row["file"] for row in rows) and all(field.names for field in fields):
        by_name = {image_id(row.file("file") or "").casefold(): row for row in rows}
        found = [[by_name[name.casefold()] for name in field.names if name.casefold() in by_name] for field in fields]
        if missing := [field.names[0] for field, own in zip(fields, found, strict=True) if not own]:
            raise InputError(f"{table}: has no row for {', '.join(missing[:5])}. Add one for every field.")
        if strays := [row for row in rows if not any(row in own for own in found)]:
            raise strays[0].error(f"{strays[0]['file']!r} is listed twice, or is not among the frames.")
        rows = [own[0] for own in found]
    elif len(rows) != len(fields):
        raise InputError(f"{table}: has {len(rows)} rows for {len(fields)} fields. Give one per field, in order.")
    return np.array([[row.number("x_um"), row.number("y_um")] for row in rows])
