"""`slidefree dataset pairs` and `slidefree dataset histobit3d`."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from slidefree.data import authors_layout, builders
from slidefree.data.pairs import PairTiler, read_pairs
from slidefree.data.splits import SPLITS
from slidefree.data.volumes import VolumeTiler, plan_sources
from slidefree.errors import BatchError, InputError, check_positive, check_share
from slidefree.hub.cards import dataset_card, write_card
from slidefree.imaging.image import Channels
from slidefree.outputs import check_folder, check_not_input, folder_is_current, staged_folder
from slidefree.progress import note, progress
from slidefree.provenance import make_record

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike] | None


def dataset_pairs(
    pairs: PathLike,
    *,
    out: PathLike,
    mpp: float | None = None,
    z_step: float | None = None,
    he_mpp: float | None = None,
    sim_mpp: float | None = None,
    tile_mpp: float = 0.5,
    tile_size: int = 256,
    min_tissue: float = 0.25,
    aligned: bool = False,
    channels: Channels | None = None,
    z: int | None = None,
    axes: str | None = None,
) -> Path:
    """Build paired H&E and slide-free tiles, registering each pair of slides that is not yet aligned.

    Args:
        pairs: A table with the columns `he` and `sim`, and optionally `patient`, `split`, `mpp`, `he_mpp` and
            `sim_mpp`. A row with one file gives unpaired tiles.
        mpp: Pixel size in µm, for the files that record none. `he_mpp` and `sim_mpp` do that for one side.
        min_tissue: The share of a tile that must be tissue on both sides.
        aligned: Take each pair as registered, without checking.
        channels: Of the slide-free images, by index or name.
    """
    check_positive(mpp=mpp, z_step=z_step, he_mpp=he_mpp, sim_mpp=sim_mpp, tile_mpp=tile_mpp, tile_size=tile_size)
    check_share("min-tissue", min_tissue)
    listed = read_pairs(Path(pairs))
    tiler = PairTiler(
        tile_size=tile_size, tile_mpp=tile_mpp, min_tissue=min_tissue, aligned=aligned,
        mpp=mpp, he_mpp=he_mpp, sim_mpp=sim_mpp, channels=channels, z=z, axes=axes,
    )  # fmt: skip
    inputs = [Path(pairs), *(file for pair in listed for file in pair.files.values())]
    return _build(
        "dataset pairs", builders.PairedTilesBuilder, {"default": listed}, tiler.rows, Path(out), inputs, asdict(tiler)
    )


def dataset_histobit3d(
    source: PathLike | None = None,
    *,
    out: PathLike,
    volumes: Paths = None,
    he: Paths = None,
    fluorescence: Paths = None,
    splits: PathLike | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    volume_mpp: float | None = None,
    he_mpp: float | None = None,
    tile_mpp: float | None = None,
    tile_size: int = 512,
    axes: str | None = None,
) -> Path:
    """Build tiles of phase volumes, their fluorescence and unpaired H&E.

    Args:
        source: A folder in the BIT authors' layout, or one with several, each of which becomes a config. Its tiles
            are taken as they are, at `mpp` and `z_step`, by default the authors' 0.1625 and 0.5 µm.
        volumes: In place of `source`: whole phase volumes, or folders of them.
        he: H&E slides of the same kind of tissue, or folders of them.
        fluorescence: Registered fluorescence for some of the volumes, named as they are.
        splits: A table with `name`, and `split`, `patient` or both.
        mpp: Pixel size in µm, for the files that record none. `volume_mpp` and `he_mpp` override one side's.
        tile_mpp: The pixel size that all is brought to. By default the first volume's.
    """
    check_positive(mpp=mpp, z_step=z_step, volume_mpp=volume_mpp, he_mpp=he_mpp, tile_mpp=tile_mpp, tile_size=tile_size)
    command, builder, given = (
        "dataset histobit3d",
        builders.HistoBit3dBuilder,
        [_paths(p) for p in (volumes, he, fluorescence)],
    )
    if source is not None and not any(given):
        if splits or volume_mpp or he_mpp or tile_mpp:
            raise InputError(
                f"{source}: its tiles are taken as they are. Leave out --splits and every pixel size but --mpp."
            )
        subsets = authors_layout.find_subsets(Path(source))
        voxel = {"mpp": mpp or authors_layout.AUTHORS_VOXEL[0], "z_step": z_step or authors_layout.AUTHORS_VOXEL[1]}
        note(f"{source}: tiles are recorded at {voxel['mpp']} µm per pixel, and slices {voxel['z_step']} µm apart.")
        configs = {name: authors_layout.list_tiles(folder) for name, folder in subsets.items()}
        inputs = sorted(
            {
                path.parents[1]
                for tiles in configs.values()
                for tile in tiles
                for path in (tile.file, tile.fluorescence)
                if path
            }
        )
        return _build(
            command, builder, configs, lambda tile: [authors_layout.tile_row(tile, **voxel)], Path(out), inputs, voxel
        )
    if not given[0]:
        raise InputError("Give either a folder in the authors' layout, or --volumes with --he.")
    if source is not None:  # Then it is the folder that the other paths count from.
        given = [[path if path.exists() else Path(source) / path for path in paths] for paths in given]
    sources = plan_sources(given[0], given[1], given[2], None if splits is None else Path(splits))
    tiler = VolumeTiler(
        tile_size=tile_size, tile_mpp=tile_mpp, mpp=mpp, volume_mpp=volume_mpp, he_mpp=he_mpp, z_step=z_step, axes=axes
    )
    tiler = replace(tiler, tile_mpp=tile_mpp or tiler.open(sources[0]).mpp)
    inputs = [*(path for each in sources for path in (each.path, each.fluorescence) if path), *_paths(splits)]
    return _build(command, builder, {"default": sources}, tiler.rows, Path(out), inputs, asdict(tiler))


def _paths(given: Paths) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(path) for path in given or ()]


def _build(
    command: str,
    builder: Any,
    configs: Mapping[str, Sequence[Any]],
    rows_of: Callable[[Any], Iterable[dict[str, Any]]],
    out: Path,
    inputs: list[Path],
    settings: dict[str, Any],
) -> Path:
    """Export the rows of every item, each of which has a `split`. Items that fail are listed, and the rest kept."""
    check_not_input(out, inputs)
    check_folder(out, ["README.md"])
    record = make_record(command, inputs=filter(Path.exists, inputs), **settings)
    if folder_is_current(out, record | {"complete": True}):
        note(f"{out}: already done.")
        return out
    failures: dict[str, str] = {}
    cut_off: list[Any] = []  # Those that failed after some of their rows.
    total = sum(map(len, configs.values()))

    def rows(items: Sequence[Any], split: str) -> Iterator[dict[str, Any]]:
        for item in items:
            if item.split == split and repr(item) not in failures:
                count = 0
                try:
                    for count, row in enumerate(rows_of(item), 1):  # noqa: B007
                        yield row
                except InputError as error:
                    failures[repr(item)] = str(error)
                    cut_off.extend([item] * bool(count))
                advance(1)

    def export() -> dict[str, dict[str, int]]:
        splits = {name: {split: rows(items, split) for split in SPLITS} for name, items in configs.items()}
        return builders.export(builder, splits, folder)

    with staged_folder(out, record) as folder, progress("Building", total, "input") as advance:
        counts = export()
        while cut_off:  # Half a volume must not be trained on, and Parquet cannot take rows back.
            cut_off.clear()
            for part in list(folder.iterdir()):
                shutil.rmtree(part)
            counts = export()
        if not counts:
            raise BatchError(failures, total)
        write_card(folder, dataset_card(command, counts, settings), out)
        record |= {"complete": not failures, "results": {"configs": counts}}
    for name, sizes in counts.items():
        note(f"{name}: {', '.join(f'{count} {split} rows' for split, count in sizes.items())}.")
    if failures:
        raise BatchError(failures, total)
    return out
