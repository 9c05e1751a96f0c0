"""From a user's whole phase volumes and H&E slides to rows of tiles at one pixel size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.data.splits import Member, assign_splits
from slidefree.data.tiles import pixel_cells
from slidefree.errors import InputError
from slidefree.imaging import Image, image_id, open_image
from slidefree.imaging.colorize import nuclear_channels
from slidefree.imaging.readers import is_image, is_zarr
from slidefree.imaging.resample import resized, shrunk, to_dtype
from slidefree.imaging.slide_tiles import SlideTiles
from slidefree.imaging.tiling import blend_axis, tile_extent, tissue_tiles
from slidefree.imaging.tissue import detect_tissue
from slidefree.parallel import map_ahead
from slidefree.tables import read_table

MIN_HE_TISSUE = 0.25


@dataclass(frozen=True)
class Source:
    domain: str
    path: Path
    fluorescence: Path | None = None
    patient: str | None = None
    split: str = "train"

    @property
    def name(self) -> str:
        return image_id(self.path)


def expand(paths: Sequence[Path], *, stacks: bool) -> list[Path]:
    """The images that the paths stand for. With `stacks`, a folder of numbered 2D files is one."""
    found = []
    for path in paths:
        if path.is_dir() and not is_zarr(path) and not (stacks and _is_stack(path)):
            inside = [p for p in sorted(path.iterdir()) if is_image(p) or (stacks and p.is_dir() and p.name[0] != ".")]
            if not inside:
                raise InputError(f"{path}: holds no images. Check the path.")
            found += inside
        else:
            found.append(path)
    return found


def _is_stack(folder: Path) -> bool:
    with suppress(InputError):
        return open_image(folder).depth > 1
    return False


def _with_fluorescence(volumes: list[Source], files: Sequence[Path]) -> list[Source]:
    """Partners have the same name. Failing that, a lone volume gets a lone file."""
    by_name = {image_id(file).casefold(): file for file in files}
    if len(files) == len(volumes) == 1:
        return [replace(volumes[0], fluorescence=files[0])]
    names = {volume.name.casefold() for volume in volumes}
    if strays := [file for file in files if image_id(file).casefold() not in names]:
        raise InputError(
            f"{strays[0]}: no volume has this name. Name each fluorescence file as its volume, in another folder."
        )
    return [replace(volume, fluorescence=by_name.get(volume.name.casefold())) for volume in volumes]


def plan_sources(
    volumes: Sequence[Path], he: Sequence[Path], fluorescence: Sequence[Path], table: Path | None
) -> list[Source]:
    """Every volume and slide with its split: from the table's `name`, `patient` and `split`, or by volume and slide."""
    bit = [Source("bit", path) for path in expand(volumes, stacks=True)]
    domains = (
        _with_fluorescence(bit, expand(fluorescence, stacks=True)),
        [Source("he", path) for path in expand(he, stacks=False)],
    )
    for sources in domains:
        names = [source.name.casefold() for source in sources]
        if twice := [source for source in sources if names.count(source.name.casefold()) > 1]:
            raise InputError(f"{twice[0].path} and {twice[-1].path} share a name. Rename one.")
    if table is None:
        return [
            replace(source, split=split)
            for sources in domains
            for source, split in zip(sources, assign_splits([Member(s.name, "", s.name) for s in sources]), strict=True)
        ]
    rows, sources = {}, [*domains[0], *domains[1]]
    for row in read_table(table, ["name"]):
        name = image_id(row["name"]).casefold()
        if name in rows or name not in {source.name.casefold() for source in sources}:
            raise row.error(f"{row['name']!r} is listed twice, or is none of the volumes and slides given.")
        rows[name] = row
    if missing := [source.name for source in sources if source.name.casefold() not in rows]:
        raise InputError(f"{table}: has no row for {', '.join(missing)}. Add one for every volume and slide.")
    own = [rows[source.name.casefold()] for source in sources]
    splits = assign_splits(
        [Member(row["patient"] or row["name"], row["split"], f"{table}, line {row.line}") for row in own]
    )
    return [
        replace(s, patient=row["patient"] or None, split=split)
        for s, row, split in zip(sources, own, splits, strict=True)
    ]


@dataclass(frozen=True, kw_only=True)
class VolumeTiler:
    tile_size: int
    tile_mpp: float | None
    mpp: float | None
    volume_mpp: float | None
    he_mpp: float | None
    z_step: float | None
    axes: str | None

    def open(self, source: Source) -> Image:
        own, axes = (self.volume_mpp, self.axes) if source.domain == "bit" else (self.he_mpp, None)
        image = open_image(
            open_image(source.path, mpp=own, axes=axes), mpp=self.mpp, z_step=self.z_step, override=False
        )
        image.require_mpp(f"--{'volume' if source.domain == 'bit' else 'he'}-mpp or --mpp")
        return image

    def rows(self, source: Source) -> Iterator[dict[str, Any]]:
        image = self.open(source)
        mpp = self.tile_mpp or image.require_mpp()
        common = {
            "domain": source.domain,
            "source": source.name,
            "patient": source.patient,
            "mpp": mpp,
            "preprocessed": False,
        }
        tiles = (
            self._phase_tiles(image, source.fluorescence, mpp) if source.domain == "bit" else self._he_tiles(image, mpp)
        )
        return (common | tile for tile in tiles)

    def _phase_tiles(self, image: Image, partner: Path | None, mpp: float) -> Iterator[dict[str, Any]]:
        """Raw tiles that cover every voxel, so that training can join them and preprocess as `stain` does."""
        factor = tile_extent(image, 1000, mpp) / 1000
        views = {"image": image if factor == 1 else shrunk(image, factor)}
        dtypes, grid = {"image": image.dtype}, views["image"]
        if partner is not None:
            glow = open_image(partner)
            if (
                len(named := nuclear_channels(glow)) == 1
            ):  # A dataset keeps no names, so the nuclear channel goes first.
                glow = glow.select_channels([*named, *(i for i in range(glow.channels) if i not in named)])
            field = (
                (glow.height, glow.width)
                if glow.mpp is None
                else np.multiply((glow.height, glow.width), glow.mpp / image.require_mpp())
            )
            if glow.depth != image.depth or not np.allclose(field, (image.height, image.width), rtol=0.01):
                raise InputError(
                    f"{partner}: does not cover the same voxels as {image.source}. Register and crop it first."
                )
            same = (glow.height, glow.width) == (grid.height, grid.width)
            views["fluorescence"], dtypes["fluorescence"] = (
                glow if same else resized(glow, grid.height, grid.width),
                glow.dtype,
            )
        down, across = (blend_axis(length, self.tile_size, min_overlap=0) for length in (grid.height, grid.width))

        def tile(place: tuple[int, ...]) -> dict[str, Any]:
            z, y, x = place
            cells = {
                "z": z,
                "y": y,
                "x": x,
                "source_height": grid.height,
                "source_width": grid.width,
                "z_step": image.z_step,
            }
            cells |= pixel_cells("fluorescence", None)
            for name, view in views.items():
                cells |= pixel_cells(name, to_dtype(view.read(y, x, down.size, across.size, z=z), dtypes[name]))
            return cells

        return map_ahead(tile, product(range(grid.depth), down.starts, across.starts))

    def _he_tiles(self, image: Image, mpp: float) -> Iterator[dict[str, Any]]:
        if image.channels != 3:
            raise InputError(f"{image.source}: has {image.channels} channel(s), so it is no H&E. Check --he.")
        image = image.select_slice(None)
        size = min(self.tile_size, int(min(image.height, image.width) * image.require_mpp() / mpp))
        tissue, extent = detect_tissue(image, "he"), tile_extent(image, size, mpp)
        coords = tissue_tiles(tissue.mask, (image.height, image.width), extent, min_tissue=MIN_HE_TISSUE)
        if not len(coords):
            raise InputError(f"{image.source}: shows no tissue. Check the file, or leave it out.")
        tiles = SlideTiles(image, tissue, coords, extent, size)

        def tile(corner: list[int]) -> dict[str, Any]:
            pixels = tiles.read_to_size(*corner)
            cells = {
                "z": None,
                "z_step": None,
                "x": corner[0],
                "y": corner[1],
                "source_height": image.height,
                "source_width": image.width,
            }
            return cells | pixel_cells("image", pixels) | pixel_cells("fluorescence", None)

        return map_ahead(tile, coords.tolist())
