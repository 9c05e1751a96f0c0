"""A `dataset pairs` folder, read for training and evaluation."""

from pathlib import Path
from typing import Any

import numpy as np

from slidefree.data.tiles import TileDataset, dataset_record
from slidefree.errors import InputError

SIDES = "he", "sim"


def pair_splits(folder: Path) -> list[str]:
    record = dataset_record(folder)
    if record["command"] != "dataset pairs":
        raise InputError(f"{folder}: holds no paired tiles. Make them with `slidefree dataset pairs`.")
    return list(record["results"]["configs"]["default"])


class PairedTiles:
    @classmethod
    def open(cls, folder: Path, split: str) -> "PairedTiles":
        pair_splits(folder)
        return cls(TileDataset(folder, split), split)

    def __init__(self, rows: TileDataset, split: str) -> None:
        self.rows = rows
        shapes = {side: self.rows.column(f"{side}_shape") for side in SIDES}
        self.having = {side: np.flatnonzero([shape is not None for shape in shapes[side]]) for side in SIDES}
        self.paired = np.intersect1d(self.having["he"], self.having["sim"])
        counts = {shape[2] for shape in shapes["sim"] if shape}
        if len(counts) != 1 or not len(self.having["he"]):
            raise InputError(
                f"{rows.folder}: its {split} split needs H&E, and slide-free tiles that all have the same channels. "
                "Build it again with more pairs, or with --channels."
            )
        self.channels: int = counts.pop()
        settings = self.rows.record["settings"]
        self.tile_size, self.tile_mpp = settings["tile_size"], settings["tile_mpp"]
        self.slides = np.unique(self.rows.column("slide"), return_inverse=True)[1]
        self._places = list(zip(*(self.rows.column(name) for name in ("slide", "x", "y")), strict=True))
        self._index = {place: i for i, place in enumerate(self._places)}
        self._extents = dict(zip(self.rows.column("slide"), self.rows.column("extent"), strict=True))

    def read(self, index: int, shift: tuple[int, int] = (0, 0)) -> dict[str, Any]:
        """A row, cut (down, right) pixels into its neighbours as far as it has them."""
        row, (slide, x, y) = self.rows[index], self._places[index]
        extent = self._extents[slide]
        for down, right in ((shift[0], shift[1]), (0, shift[1]), (shift[0], 0)):
            grid = [
                [(slide, x + j * extent, y + i * extent) for j in range(1 + bool(right))] for i in range(1 + bool(down))
            ]
            if (down or right) and all(place in self._index for line in grid for place in line):
                rows = [[self.rows[self._index[place]] for place in line] for line in grid]
                for side in (side for side in SIDES if row[side] is not None):
                    joined = np.vstack([np.hstack([each[side] for each in line]) for line in rows])
                    row[side] = joined[down : down + self.tile_size, right : right + self.tile_size]
                break
        return dict(row)
