"""Tile datasets on disk: Parquet, with each image as its raw bytes beside its shape and dtype.

`datasets.Image` would wrap multi-channel 16-bit pixels to 8 bits, and `Array3D` is ten times slower to read.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.cache import cached
from slidefree.errors import InputError, reading, require
from slidefree.outputs import folder_record
from slidefree.provenance import FORMAT_VERSION, Record, fingerprint


def pixel_cells(column: str, pixels: np.ndarray | None) -> dict[str, Any]:
    if pixels is None:
        return dict.fromkeys((column, f"{column}_shape", f"{column}_dtype"))
    stored = pixels.astype(pixels.dtype.newbyteorder("<"), copy=False)
    return {column: stored.tobytes(), f"{column}_shape": list(pixels.shape), f"{column}_dtype": stored.dtype.str}


def dataset_record(folder: Path) -> Record:
    record = folder_record(folder)
    if record is None or "configs" not in record.get("results", {}):
        raise InputError(f"{folder}: is not a finished slidefree dataset. Make one with `slidefree dataset`.")
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder}: was built by a newer slidefree. Upgrade slidefree to use it.")
    return record


class TileDataset(Sequence[dict[str, Any]]):
    """Random access to one split, with images as read-only (H, W, C) arrays. It needs pyarrow, not `datasets`.

    The first use copies the split to the cache in Arrow's format, which is then mapped into memory.
    """

    def __init__(self, folder: str | os.PathLike[str], split: str = "train", config: str | None = None) -> None:
        arrow = require("pyarrow", package="pyarrow", purpose="Reading a dataset")
        parquet = require("pyarrow.parquet", package="pyarrow", purpose="Reading a dataset")
        self.folder, self.record = Path(folder), dataset_record(Path(folder))
        configs = self.record["results"]["configs"]
        config = config or next(iter(configs))
        if split not in configs.get(config, {}):
            held = "; ".join(f"{name}: {', '.join(splits)}" for name, splits in configs.items())
            raise InputError(f"{folder}: has no split {split!r} in {config!r}. It holds {held}.")
        files = [self.folder / name for name in self.record["files"] if name.startswith(f"{config}/{split}-")]

        def copy(entry: Path) -> None:
            with arrow.ipc.new_file(entry / "tiles.arrow", parquet.read_schema(files[0])) as writer:
                for file in map(parquet.ParquetFile, files):
                    for group in range(file.num_row_groups):
                        writer.write_table(file.read_row_group(group))

        with reading(folder):
            self.key = fingerprint(files)
            entry = cached("tiles", self.key, copy, keep=6)
        self._table = arrow.ipc.open_file(arrow.memory_map(str(entry / "tiles.arrow"))).read_all()
        self._images = [name for name in self._table.column_names if f"{name}_dtype" in self._table.column_names]
        self._columns = {name: self._table[name] for name in self._table.column_names}

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def column(self, name: str) -> list[Any]:
        return list(self._columns[name].to_pylist())

    def __getitem__(self, index: Any) -> Any:
        row = {name: column[index].as_py() for name, column in self._columns.items() if name not in self._images}
        for name in self._images:
            shape, dtype = row.pop(f"{name}_shape"), row.pop(f"{name}_dtype")
            row[name] = dtype and np.frombuffer(self._columns[name][index].as_buffer(), dtype).reshape(shape)
        return row
