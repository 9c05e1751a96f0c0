"""`slidefree embed`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.errors import check_choice, check_positive, check_share
from slidefree.imaging import Image, ImageSource
from slidefree.imaging.image import Channels
from slidefree.imaging.readers import open_slide
from slidefree.imaging.slide_tiles import SlideTiles
from slidefree.imaging.tiling import tile_extent, tissue_tiles
from slidefree.imaging.tissue import detect_tissue
from slidefree.inference import features
from slidefree.inference.encoder import Encoder
from slidefree.inference.features import SlideFeatures
from slidefree.inference.loading import ModelSource
from slidefree.inference.team import Team, team_for
from slidefree.intensity import MODALITIES
from slidefree.outputs import check_replaceable
from slidefree.progress import note, progress
from slidefree.provenance import Record, is_current, make_record
from slidefree.reports import pictures
from slidefree.workflows.batch import name_inputs, run_each


def embed(
    slides: ImageSource | Sequence[ImageSource],
    *,
    model: ModelSource,
    out: str | os.PathLike[str] | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    tile_mpp: float | None = None,
    tile_size: int | None = None,
    channels: Channels | None = None,
    modality: str | None = None,
    z: int | None = None,
    axes: str | None = None,
    min_tissue: float = 0.1,
    precision: str = "auto",
    trust_remote_code: bool = False,
) -> Any:
    """Embed the tissue tiles of slides.

    Args:
        slides: A path or an array, or a list of them. A folder stands for the slides in it, or with `z` for a stack.
        model: A model folder, a Hub name or a loaded model.
        out: Folder for `<slide>.h5` and `previews/<slide>.png`. Without it nothing is written.
        mpp: Pixel size in µm. It overrides one slide's own, and in a batch fills in where a file has none.
        tile_mpp: Pixel size of the tiles in µm. By default the model's, or 0.5.
        tile_size: Side of the tiles at that pixel size. By default the model's, or 256.
        channels: Which channels to use, by index or name.
        modality: "he" or "fluorescence". By default a bright background means H&E.
        z: Which slice of a stack, from 0.
        axes: What the stored axes are, where the file does not say.
        min_tissue: The share of a tile that must be tissue. 0 keeps every tile.

    Returns:
        For one slide, its `SlideFeatures`, with `.features` (N, D) and `.coords` (N, 2). For a list or a folder,
        a list of them, which with `out` reads each file when it is asked for.

    Raises:
        BatchError: Some slides of a batch failed. The others are done.
    """
    check_positive(mpp=mpp, z_step=z_step, tile_mpp=tile_mpp, tile_size=tile_size)
    if modality is not None:
        check_choice("modality", modality, MODALITIES)
    check_share("min-tissue", min_tissue)
    sources: list[Any] = list(slides) if isinstance(slides, list | tuple) else [slides]
    inputs = name_inputs(sources, expand_folders=z is None)
    many = isinstance(slides, list | tuple) or len(inputs) > 1

    team = team_for(out)
    encoder = Encoder(model, precision=precision, trust_remote_code=trust_remote_code)
    tile_size = tile_size or getattr(encoder.config, "tile_size", 256)
    job = _Job(encoder, tile_size, tile_mpp or getattr(encoder.config, "tile_mpp", 0.5), modality, min_tissue, team)

    def work(name: str, source: ImageSource) -> SlideFeatures | Path:
        with team.together():
            spacing: dict[str, Any] = {"mpp": mpp, "z_step": z_step, "override": len(inputs) == 1}
            image = open_slide(source, axes=axes, z=z, channels=channels, **spacing)
            request = job.request(image, z=z, channels=channels, axes=axes)
            if out is None:
                return job.to_memory(name, image, request)
            return job.to_folder(name, image, request, Path(out))

    results = run_each(inputs, work)
    embedded = results if out is None else _FeatureFiles(results)
    return embedded if many else embedded[0]


@dataclass(frozen=True)
class _FeatureFiles(Sequence[SlideFeatures]):
    """A cohort's features need not fit in memory."""

    paths: list[Any]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        found = self.paths[index]
        return _FeatureFiles(found) if isinstance(index, slice) else features.read_features(found)


@dataclass(frozen=True)
class _Job:
    encoder: Encoder
    tile_size: int
    tile_mpp: float
    modality: str | None
    min_tissue: float
    team: Team

    def request(self, image: Image, **selection: Any) -> Record:
        settings = {name: getattr(self, name) for name in ("tile_size", "tile_mpp", "modality", "min_tissue")}
        settings |= {"mpp": image.require_mpp(), "precision": self.encoder.precision, **selection}
        return make_record("embed", inputs=image.files, model_sha256=self.encoder.sha256, **settings)

    def to_memory(self, name: str, image: Image, request: Record) -> SlideFeatures:
        tiles, record, batches = self._start(name, image, request)
        return SlideFeatures(name, np.concatenate(list(batches)), tiles.coords, tiles.extent, record)

    def to_folder(self, name: str, image: Image, request: Record, out: Path) -> Path:
        path, preview = out / f"{name}.h5", out / "previews" / f"{name}.png"

        def is_done() -> bool:
            stored = features.stored_record(path)
            check_replaceable(path, ours=stored is not None)
            check_replaceable(preview, ours=pictures.stored_record(preview) is not None)
            if done := bool(image.files) and is_current(stored, request):  # An array has no fingerprint.
                note(f"{name}: already done.")
            return done

        if not self.team.decide(is_done):
            tiles, record, batches = self._start(name, image, request)
            self.team.write(partial(self._write, path, preview, tiles, record), batches)
        return path

    def _write(
        self, path: Path, preview: Path, tiles: SlideTiles, record: Record, batches: Iterable[np.ndarray]
    ) -> None:
        image = tiles.image
        shape, extent = (image.height, image.width), tiles.extent
        picture = pictures.tissue_preview(tiles.tissue.picture(), tiles.tissue.mask, tiles.coords, extent, shape)
        # Reports find the slide again through its preview. The feature file travels, and holds no path.
        source = str(image.files[0].absolute()) if image.files else None
        pictures.save_picture(preview, picture, record | {"source": source})
        layout = features.coords_attributes(
            shape=shape, tile_size=self.tile_size, tile_mpp=self.tile_mpp, extent=extent
        )
        encoder, shares = self.encoder.short_name, tiles.tissue_shares()
        features.write_features(
            path, tiles.coords, batches, tissue=shares, attributes=layout, encoder=encoder, record=record
        )

    def _start(self, name: str, image: Image, request: Record) -> tuple[SlideTiles, Record, Iterator[np.ndarray]]:
        extent = tile_extent(image, self.tile_size, self.tile_mpp)
        tissue = detect_tissue(image, self.modality)
        self.encoder.check_channels(image, tissue.modality)
        coords = tissue_tiles(tissue.mask, (image.height, image.width), extent, min_tissue=self.min_tissue)
        tiles = SlideTiles(image, tissue, coords, extent, self.tile_size)
        window = tiles.window(self.encoder.processor.percentiles) if len(coords) else None
        results = {
            "status": "ok" if len(coords) else "no tissue",
            "modality": tissue.modality,
            "channels": list(image.channel_names),
            "window": None if window is None else window.tolist(),
            "origin": list(image.origin),
            "encoder_sha256": self.encoder.identity,
            "layout_size": getattr(self.encoder.config, "layout_size", 0),
        }
        if self.team.writes:
            note(f"{name}: modality {tissue.modality}, {f'{len(coords)} tiles' if len(coords) else 'no tissue'}.")

        def batches() -> Iterator[np.ndarray]:
            if window is None:
                yield np.zeros((0, self.encoder.width()), np.float32)
                return
            with progress(name if self.team.writes else None, len(coords), "tile") as advance:
                for batch in self.encoder.embed(tiles, window, self.team):
                    advance(len(batch))
                    yield batch

        return tiles, request | {"results": results}, batches()
