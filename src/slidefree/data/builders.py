"""The two `datasets` builders, and their export as Parquet that `load_dataset` opens."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets import Features, List, Value
from pyarrow import parquet

Rows = Iterable[dict[str, Any]]
GROUPS_PER_SHARD = 32


def _pixels(column: str) -> dict[str, Any]:
    return {column: Value("binary"), f"{column}_shape": List(Value("int32")), f"{column}_dtype": Value("string")}


def _values(dtype: str, *columns: str) -> dict[str, Any]:
    return {column: Value(dtype) for column in columns}


class _TileBuilder(datasets.GeneratorBasedBuilder):
    """Builds one split from rows that are made as they are asked for."""

    DEFAULT_WRITER_BATCH_SIZE = 32  # Rows per row group, of about half a megabyte each.
    FEATURES: Features
    split: str
    rows: Rows

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(description=self.__doc__ or "", features=self.FEATURES)

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [datasets.SplitGenerator(name=self.split)]

    def _generate_examples(self, **_: Any) -> Iterator[tuple[int, dict[str, Any]]]:
        yield from enumerate(self.rows)


class PairedTilesBuilder(_TileBuilder):
    """Registered tiles of H&E and of a slide-free modality."""

    FEATURES = Features(
        _pixels("he")
        | _pixels("sim")
        | {f"{side}_window": List(List(Value("float64"))) for side in ("he", "sim")}
        | _values("string", "slide", "patient")
        | _values("int64", "x", "y", "extent")
        | _values("float64", "mpp", "confidence")
    )


class HistoBit3dBuilder(_TileBuilder):
    """Tiles of phase volumes with their fluorescence, and unpaired tiles of H&E."""

    FEATURES = Features(
        _pixels("image")
        | _pixels("fluorescence")
        | _values("string", "domain", "source", "patient")
        | _values("int64", "z", "x", "y", "source_height", "source_width")
        | _values("float64", "mpp", "z_step")
        | _values("bool", "preprocessed")
    )


def _export_split(builder: _TileBuilder, folder: Path) -> int:
    """Write the builder's rows as shards, and count them.

    Not by `download_and_prepare`, which chunks and compresses the pixels at a quarter of the speed, and whose
    cache hands back the rows of files that have since changed.
    """
    schema, examples, count = builder.info.features.arrow_schema, builder._generate_examples(), 0
    groups = iter(lambda: [row for _, row in islice(examples, builder.DEFAULT_WRITER_BATCH_SIZE)], [])
    for shard, first in enumerate(groups):
        folder.mkdir(exist_ok=True)
        path = folder / f"{builder.split}-{shard:05}.parquet"
        with parquet.ParquetWriter(
            path, schema, compression="none", use_dictionary=False, write_statistics=False
        ) as file:
            for rows in chain([first], islice(groups, GROUPS_PER_SHARD - 1)):
                file.write_table(pyarrow.Table.from_pylist(rows, schema))
                count += len(rows)
    return count


def export(
    builder_class: type[_TileBuilder], configs: Mapping[str, Mapping[str, Rows]], folder: Path
) -> dict[str, dict[str, int]]:
    """Write `<config>/<split>-N.parquet`. Returns the rows of each split that has any."""
    counts: dict[str, dict[str, int]] = {}
    for config, splits in configs.items():
        for split, rows in splits.items():
            with tempfile.TemporaryDirectory() as unused_cache:
                builder = builder_class(cache_dir=unused_cache)
            builder.split, builder.rows = split, rows
            if count := _export_split(builder, folder / config):
                counts.setdefault(config, {})[split] = count
    return counts
