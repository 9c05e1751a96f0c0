"""From a table of H&E and slide-free slides to rows of paired tiles."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.cache import cached
from slidefree.data.paired_tiles import SIDES
from slidefree.data.splits import Member, assign_splits
from slidefree.data.tiles import pixel_cells
from slidefree.errors import InputError
from slidefree.imaging import image_id
from slidefree.imaging.image import Channels
from slidefree.imaging.readers import open_plane
from slidefree.imaging.registration import align
from slidefree.imaging.registration.features import Side
from slidefree.imaging.scratch import with_pyramid
from slidefree.imaging.slide_tiles import SlideTiles
from slidefree.imaging.tiling import coverage_at, tile_extent, tissue_tiles
from slidefree.imaging.tissue import detect_tissue
from slidefree.imaging.transform import Transform, warped
from slidefree.parallel import map_ahead
from slidefree.progress import note, progress
from slidefree.provenance import fingerprint
from slidefree.tables import Row, read_table

MIN_TRUSTED = 0.5  # Of a tile's shared tissue.
NEAR_IDENTITY = 1.5  # Pixels of median shift that are not worth resampling for.


@dataclass(frozen=True)
class Pair:
    """A row of the table. One side may be missing, which gives unpaired tiles."""

    name: str
    files: dict[str, Path]
    mpps: dict[str, float | None]
    patient: str
    split: str


def read_pairs(table: Path) -> list[Pair]:
    rows = read_table(table, SIDES)
    files = [{side: path for side in SIDES if (path := row.file(side))} for row in rows]
    seen: dict[Path, Row] = {}
    for row, own in zip(rows, files, strict=True):
        if not own:
            raise row.error("names no file. Fill in he, sim or both, or delete the row.")
        if any(other["patient"] for other in rows) and not row["patient"]:
            raise row.error("has no patient, so its split could leak. Fill it in.")
        for path in own.values():
            if (first := seen.setdefault(path.resolve(), row)) is not row or len(set(own.values())) < len(own):
                raise row.error(f"{path.name} is also listed at line {first.line}. List each file once.")
    ids = [image_id(own.get("sim") or own["he"]) for own in files]
    names = [name if ids.count(name) == 1 else f"{name} (line {row.line})" for name, row in zip(ids, rows, strict=True)]
    patients = [row["patient"] or name for row, name in zip(rows, names, strict=True)]
    members = [
        Member(patient, row["split"], f"{table}, line {row.line}") for row, patient in zip(rows, patients, strict=True)
    ]
    mpps = [{side: row.optional_number(f"{side}_mpp") or row.optional_number("mpp") for side in SIDES} for row in rows]
    return list(map(Pair, names, files, mpps, patients, assign_splits(members)))


def _registered(sim: Side, he: Side) -> tuple[Transform, np.ndarray]:
    """The transform and its confidence map, which a rerun takes from the cache."""

    def build(entry: Path) -> None:
        alignment = align.align(sim, he)
        (entry / "transform.json").write_text(json.dumps(alignment.transform.to_json()), "utf-8")
        np.save(entry / "confidence.npy", alignment.confidence)

    key = [(fingerprint(side.image.files), side.mpp, side.tissue.overview.tobytes()[::97]) for side in (sim, he)]
    entry = cached("alignments", key, build, keep=1000)
    transform = Transform.from_json(json.loads((entry / "transform.json").read_bytes()))
    confidence = np.load(entry / "confidence.npy")
    if same := align.identity(sim, he):
        points = (np.argwhere(confidence > 0)[:, ::-1] + 0.5) * sim.image.width / confidence.shape[1]
        if np.median(np.linalg.norm(transform(points) - same(points), axis=1)) < NEAR_IDENTITY * same.scale:
            return same, confidence
    return transform, confidence


@dataclass(frozen=True, kw_only=True)
class PairTiler:
    tile_size: int
    tile_mpp: float
    min_tissue: float
    aligned: bool
    mpp: float | None
    he_mpp: float | None
    sim_mpp: float | None
    channels: Channels | None
    z: int | None
    axes: str | None

    def _open(self, pair: Pair, side: str) -> Side:
        fill = (self.he_mpp if side == "he" else self.sim_mpp) or self.mpp
        image = open_plane(pair.files[side], pair.mpps[side], fill_mpp=fill, z=self.z, axes=self.axes)
        if side == "he" and image.channels != 3:
            raise InputError(
                f"{image.source}: has {image.channels} channel(s), so it is no H&E. Check the table's columns."
            )
        image = image if side == "he" else image.select_channels(self.channels)
        tissue = detect_tissue(image, "he" if side == "he" else None)
        if not tissue.mask.any():
            raise InputError(f"{image.source}: shows no tissue. Check the file, or delete its row.")
        return Side(image, tissue)

    def _tiles(self, side: Side) -> SlideTiles:
        extent = tile_extent(side.image, self.tile_size, self.tile_mpp)
        coords = tissue_tiles(side.tissue.mask, side.shape, extent, min_tissue=self.min_tissue, edges=False)
        return SlideTiles(side.image, side.tissue, coords, extent, self.tile_size)

    def _alignment(self, sim: Side, he: Side, copies: ExitStack) -> tuple[Side, Transform, np.ndarray]:
        if self.aligned:
            if (transform := align.identity(sim, he)) is None:
                raise InputError(
                    f"{he.image.source}: covers another area than {sim.image.source}. Leave --aligned out."
                )
            return he, transform, he.tissue.mask.astype(np.float32)
        if alignment := align.as_they_lie(sim, he):
            return he, alignment.transform, alignment.confidence
        sim, he = (replace(side, image=copies.enter_context(with_pyramid(side.image))) for side in (sim, he))
        try:
            return he, *_registered(sim, he)
        except align.MismatchError as error:
            hint = "run `slidefree register` with landmarks first. If they are already registered, add --aligned"
            raise align.MismatchError(error.finding, hint) from None

    def rows(self, pair: Pair) -> Iterator[dict[str, Any]]:
        """Tiles on the slide-free image's grid, where both sides show tissue and the alignment is trusted."""
        sides = {side: self._open(pair, side) for side in pair.files}
        grid = self._tiles(sides.get("sim") or sides["he"])
        tiles, confidence = dict.fromkeys(sides, grid), np.full(len(grid.coords), None)
        keep = np.ones(len(grid.coords), bool)
        with ExitStack() as copies:
            if len(sides) == 2:
                sim = sides["sim"]
                he, transform, local = self._alignment(sim, sides["he"], copies)
                shared, trusted, total = (
                    coverage_at(part, sim.shape, grid.coords, grid.extent)
                    for part in (local > 0, local >= align.TRUSTED, local)
                )
                keep, confidence = (
                    (shared >= self.min_tissue) & (trusted >= MIN_TRUSTED * shared),
                    total / shared.clip(1e-6),
                )
                same = he.shape == sim.shape and np.array_equal(transform.affine, np.eye(2, 3))
                image = he.image if same else warped(he.image, transform, fill=he.tissue.background)
                tiles["he"] = replace(grid, image=image, tissue=he.tissue, coords=grid.coords[keep])
            if not keep.any():
                raise InputError(
                    f"{grid.image.source}: no tile has enough trusted tissue. Check --tile-size and --tile-mpp."
                )
            note(f"{pair.name}: {keep.sum()} of {len(keep)} tiles kept.")
            common = {f"{side}_window": tiles[side].window().tolist() if side in tiles else None for side in SIDES}
            common |= {"slide": pair.name, "patient": pair.patient, "mpp": self.tile_mpp, "extent": grid.extent}

            def row(index: int) -> dict[str, Any]:
                x, y = grid.coords[index].tolist()
                cells = common | {"x": x, "y": y, "confidence": confidence[index]}
                for side in SIDES:
                    cells |= pixel_cells(side, tiles[side].read_to_size(x, y) if side in tiles else None)
                return cells

            with progress(pair.name, int(keep.sum()), "tile") as advance:
                # In runs, so that decoding goes on while a group of rows is written.
                runs = np.array_split(np.flatnonzero(keep), keep.sum() // 16 + 1)
                for rows in map_ahead(lambda run: [row(index) for index in run.tolist()], runs):
                    yield from rows
                    advance(len(rows))
