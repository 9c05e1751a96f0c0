"""Feature files: HDF5 in the layout of TRIDENT, with our provenance added."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from slidefree.errors import InputError, reading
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
    tissue: np.ndarray,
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
        file["tissue"] = tissue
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


@dataclass(frozen=True)
class FeatureKind:
    """What decides whether two files' features mean the same."""

    encoder: str
    encoder_sha256: str | None  # Only our files have it.
    width: int
    tile_size: int | None
    tile_mpp: float | None

    def __str__(self) -> str:
        digest = f" ({self.encoder_sha256[:8]})" if self.encoder_sha256 else ""
        tiles = f", on {self.tile_size} px tiles at {self.tile_mpp:g} µm" if self.tile_size and self.tile_mpp else ""
        return f"{self.width} features of {self.encoder or 'an unnamed encoder'}{digest}{tiles}"

    def matches(self, other: "FeatureKind") -> bool:
        """An encoder counts by its weights where both files tell them, so that its folder may be renamed."""
        return (replace(self, encoder=other.encoder) if self.encoder_sha256 else self) == other


@dataclass(frozen=True, eq=False)
class FeatureFile:
    """A file of ours or of TRIDENT's, whose features stay on disk until they are read."""

    path: Path
    coords: np.ndarray
    tissue: np.ndarray  # (N,) the share of each tile that is not glass. It is 1 where the file does not say.
    extent: int
    shape: tuple[int, int]  # Of the slide.
    kind: FeatureKind
    record: Record | None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def results(self) -> dict[str, Any]:
        return dict(self.record["results"]) if self.record else {}

    @property
    def modality(self) -> str:
        return str(self.results.get("modality", "he"))

    @property
    def layout_size(self) -> int:
        """So many of the first features tell where things lie in a tile, and not what tissue it is."""
        return int(self.results.get("layout_size", 0))

    def read(self) -> np.ndarray:
        """(N, D) float32."""
        with reading(self.path), h5py.File(self.path) as file:
            return np.asarray(file["features"][:], np.float32)


def open_features(path: Path) -> FeatureFile:
    with reading(path), h5py.File(path) as file:
        if "coords" not in file or "features" not in file or file["features"].shape[:-1] != file["coords"].shape[:1]:
            raise InputError(f"{path}: lacks a row of `features` for each of its `coords`. Give tile features.")
        coords, layout = file["coords"][:].astype(np.int64), dict(file["coords"].attrs)
        tissue = file["tissue"][:] if "tissue" in file and file["tissue"].shape == coords.shape[:1] else None
        numbers = {name: float(value) for name, value in layout.items() if isinstance(value, np.number)}
        record, magnification = parse_record(file.attrs.get("slidefree")), numbers.get("target_magnification")
        kind = FeatureKind(
            str(file["features"].attrs.get("encoder", "")),
            record["results"]["encoder_sha256"] if record else None,
            file["features"].shape[-1],
            int(numbers["patch_size"]) if "patch_size" in numbers else None,
            round(10 / magnification, 6) if magnification else None,
        )
    # CLAM's files give no extent, and the grid's step shows it.
    steps = np.concatenate([np.diff(np.unique(values)) for values in coords.T])
    extent = int(numbers.get("patch_size_level0", np.bincount(steps).argmax() if len(steps) else 256))
    right, bottom = (coords.max(0, initial=0) + extent).tolist()
    shape = int(numbers.get("level0_height", bottom)), int(numbers.get("level0_width", right))
    return FeatureFile(
        path, coords, np.ones(len(coords), np.float32) if tissue is None else tissue, extent, shape, kind, record
    )


def read_features(path: Path) -> SlideFeatures:
    file = open_features(path)
    return SlideFeatures(file.name, file.read(), file.coords, file.extent, file.record)
