"""Feature files: HDF5 in the layout of TRIDENT, with our provenance added."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from slidefree.errors import reading
from slidefree.outputs import staged_file
from slidefree.provenance import Record, parse_record


@dataclass(frozen=True)
class SlideFeatures:
    """A slide's tiles. There are none if it shows no tissue."""

    name: str
    features: np.ndarray  # (N, D) float32.
    coords: np.ndarray  # (N, 2) int64: (x, y) of each top-left corner, in level-0 pixels.
    tile_extent: int  # A tile's side in level-0 pixels.
    record: Record | None  # None in another program's file.


def coords_attributes(*, shape: tuple[int, int], tile_size: int, tile_mpp: float, extent: int) -> dict[str, Any]:
    # TRIDENT finds a tile's extent from the ratio of the magnifications, so that ratio is exact here, not binned.
    magnification = 10 / tile_mpp
    return {
        "patch_size": tile_size,
        "patch_size_level0": extent,
        "target_magnification": magnification,
        "level0_magnification": magnification * extent / tile_size,
        "overlap": 0,
        "level0_height": shape[0],
        "level0_width": shape[1],
    }


def write_features(
    path: Path,
    coords: np.ndarray,
    batches: Iterable[np.ndarray],
    *,
    attributes: dict[str, Any],
    encoder: str,
    record: Record,
) -> None:
    """Write batches of (n, D) features as they come. The file appears whole or not at all."""
    names = {"name": path.stem, "savetodir": "."}  # No local path travels with the file.
    # Through a Python file: when the disk fills, HDF5's own driver cannot close the file and crashes at exit.
    with staged_file(path) as staged, staged.open("w+b") as handle, h5py.File(handle, "w") as file:
        file.attrs["slidefree"] = json.dumps(record)
        file.create_dataset("coords", data=coords).attrs.update(attributes | names)
        done = 0
        for batch in batches:
            features = file.require_dataset("features", (len(coords), batch.shape[1]), np.float32)
            features[done : done + len(batch)] = batch
            done += len(batch)
        file["features"].attrs.update(names | {"encoder": encoder})


def stored_record(path: Path) -> Record | None:
    try:
        with h5py.File(path) as file:
            return parse_record(file.attrs.get("slidefree"))
    except OSError:
        return None


def read_features(path: Path) -> SlideFeatures:
    with reading(path), h5py.File(path) as file:
        extent = int(file["coords"].attrs["patch_size_level0"])
        features, record = file["features"].astype(np.float32)[:], parse_record(file.attrs.get("slidefree"))
        return SlideFeatures(path.stem, features, file["coords"][:], extent, record)
