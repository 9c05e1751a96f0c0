"""Tiles in the folder layout of the BIT paper's authors.

<subset>/BIT/{trainA,testA}/<stack>_img=<z>_P=<p>.tif      already scaled and stacked as (x, 255 - x, x)
<subset>/BIT/{trainA,testA}/<stack>_patches_stitch_metadata.txt
<subset>/FFPE_HE/{trainB,testB}/*.tif
<subset>/Fluorescence/*/<stack>_img=<z>_P=<p>.tif          our addition, optional
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.data.tiles import pixel_cells
from slidefree.errors import InputError
from slidefree.imaging import open_image
from slidefree.imaging.readers import images_in
from slidefree.progress import note

AUTHORS_VOXEL = 0.1625, 0.5  # µm per pixel (6.5 µm camera pixels at 40x), and between slices.
BIT_TILE = re.compile(r"(?:muse_bit_)?(.*?)_?img[=_](\d+)_p=(\d+)\.", re.IGNORECASE)
HE_TILE = re.compile(r"(.+?)_(?:img[=_]\d+|p=\d+|x=?\d+_y=?\d+|(?:patch|tile)[=_]?\d+)", re.IGNORECASE)
METADATA = re.compile(r"(?:muse_bit_)?(.*?)_?patches_stitch_metadata\.txt", re.IGNORECASE)


@dataclass(frozen=True)
class Tile:
    file: Path
    domain: str
    split: str
    source: str | None  # The stack or slide, if the name shows it.
    place: dict[str, int]
    fluorescence: Path | None = None


def _child(folder: Path, name: str) -> Path | None:
    return next((entry for entry in folder.iterdir() if entry.is_dir() and entry.name.casefold() == name), None)


def find_subsets(source: Path) -> dict[str, Path]:
    """Each subset's folder, under a name that `datasets` accepts for a config."""
    if not source.is_dir():
        raise InputError(f"{source}: no such folder. Check the path.")
    if _child(source, "bit"):
        return {"default": source}
    folders = sorted(entry for entry in source.iterdir() if entry.is_dir() and _child(entry, "bit"))
    subsets = {re.sub(r"[^\w-]+", "_", folder.name): folder for folder in folders}
    if not folders or len(subsets) < len(folders):
        raise InputError(
            f"{source}: holds no BIT/trainA folder, nor subsets that do. For whole stacks, use --volumes and --he."
        )
    return subsets


def _grids(bit: Path) -> dict[str, dict[int, dict[str, int]]]:
    """For each stack, where each tile number lies. The file names one slice's tiles, and its grid holds for all."""
    grids = {}
    for file in bit.rglob("*"):
        if not file.name.startswith(".") and (named := METADATA.fullmatch(file.name)):
            text = file.read_text("latin-1")  # Only digits are read, and the source's path may be in any encoding.
            size = re.search(r"width=(\d+), *height=(\d+)", text)
            rows = re.findall(r"p=(\d+)[^,\n]*, *(\d+), *(\d+), *\d+, *\d+\s*$", text, re.IGNORECASE | re.MULTILINE)
            if size is None or not rows:
                raise InputError(f"{file}: lacks the original size or the tiles' places. Restore it, or remove it.")
            whole = {"source_width": int(size[1]), "source_height": int(size[2])}
            grids[named[1].casefold()] = {int(p): whole | {"x": int(x), "y": int(y)} for p, x, y in rows}
    return grids


def _files(folder: Path | None) -> Iterator[tuple[Path, str]]:
    for part in sorted(folder.iterdir()) if folder else ():
        splits = {"train": "train", "val": "validation", "test": "test"}
        if part.is_dir() and (found := re.match("|".join(splits), part.name.casefold())):
            yield from ((file, splits[found[0]]) for file in images_in(part))


def _whole_sources(tiles: list[Tile]) -> list[Tile]:
    """Move the tiles of a stack or slide that is in two splits to the one that has most of them."""
    votes: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for tile in tiles:
        if tile.source is not None:
            votes[tile.domain, tile.source][tile.split] += 1
    chosen = {key: max(sorted(count, reverse=True), key=count.__getitem__) for key, count in votes.items()}
    if mixed := [key[1] for key, count in votes.items() if len(count) > 1]:
        note(f"Kept whole in one split, where the folders divide them by tile: {', '.join(mixed)}.")
    return [replace(tile, split=chosen.get((tile.domain, tile.source or ""), tile.split)) for tile in tiles]


def list_tiles(subset: Path) -> list[Tile]:
    bit = _child(subset, "bit") or subset
    grids, tiles = _grids(bit), []

    def key(file: Path) -> tuple[str, int, int]:
        if (named := BIT_TILE.match(file.name)) is None:
            raise InputError(
                f"{file}: is not named <stack>_img=<z>_P=<p>, so its stack is unknown. Rename or remove it."
            )
        return named[1].casefold(), int(named[2]), int(named[3])

    partners = {key(file): file for file, _ in _files(_child(subset, "fluorescence"))}
    for file, split in sorted(_files(bit), key=lambda found: key(found[0])):
        stack, z, number = key(file)
        if stack in grids and number not in grids[stack]:
            raise InputError(
                f"{file}: its stack's stitching metadata lists no tile {number}. Check that they belong together."
            )
        tiles.append(
            Tile(file, "bit", split, stack, {"z": z} | grids.get(stack, {}).get(number, {}), partners.get(key(file)))
        )
    for file, split in _files(_child(subset, "ffpe_he")):
        named = HE_TILE.match(file.name)
        tiles.append(Tile(file, "he", split, named[1].casefold() if named else None, {}))
    if not tiles:
        raise InputError(f"{subset}: holds no tiles in BIT/trainA or FFPE_HE/trainB. Check the folder.")
    return _whole_sources(tiles)


def tile_row(tile: Tile, mpp: float, z_step: float) -> dict[str, Any]:
    """The tile's very pixels. One that is stacked as (x, 255 - x, x) is marked, so that it is not scaled again."""
    pixels = open_image(tile.file).plane(fill=255)
    stacked = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    if tile.domain == "he" and not stacked:
        raise InputError(f"{tile.file}: is not 8-bit RGB. Export the H&E tile again.")
    fluorescence = open_image(tile.fluorescence).plane() if tile.fluorescence else None
    if fluorescence is not None and fluorescence.shape[:2] != pixels.shape[:2]:
        raise InputError(f"{tile.fluorescence}: differs in size from {tile.file.name}. Tile both volumes alike.")
    row = dict.fromkeys(("z", "x", "y", "source_height", "source_width")) | tile.place
    row |= {"domain": tile.domain, "source": tile.source, "patient": None, "mpp": mpp}
    row |= {"z_step": z_step if tile.domain == "bit" else None, "preprocessed": tile.domain == "bit" and stacked}
    return row | pixel_cells("image", pixels) | pixel_cells("fluorescence", fluorescence)
