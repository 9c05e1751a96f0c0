"""Volumes to virtual H&E, streamed in bands of blended tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidefree.errors import InputError
from slidefree.imaging import Image
from slidefree.imaging.image import Level
from slidefree.imaging.resample import full_weights, resample_bands, to_dtype
from slidefree.imaging.tiling import BlendAxis, blend_axis
from slidefree.inference.familiarity import differences
from slidefree.inference.loading import STAINER, ModelSource, load_model, load_stainer_processor, model_sha256
from slidefree.inference.precision import check_finite, resolve_precision
from slidefree.inference.stain_context import remembered, runs_backwards, with_context
from slidefree.inference.stain_input import stainer_view
from slidefree.inference.stain_networks import Network, Routes
from slidefree.inference.team import ALONE, Team
from slidefree.models import BitStainerImageProcessor
from slidefree.models.stainer import BitStainerConfig, CompactStainerConfig, CycleDiffusionConfig
from slidefree.parallel import map_ahead
from slidefree.progress import counted, note, progress

ROW_TILES = 32  # Stained in one call.


def _padded(view: Image, multiple: int) -> Image:
    """With its last row and column repeated, as the model would repeat them."""

    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        bottom, right = min(rows.stop, view.height), min(columns.stop, view.width)
        pixels = view.read(rows.start, columns.start, bottom - rows.start, right - columns.start, z=z)
        missing = (0, rows.stop - bottom), (0, columns.stop - right), (0, 0)
        return np.pad(pixels, missing, mode="edge") if np.any(missing) else pixels

    height, width = (side + -side % multiple for side in (view.height, view.width))
    return replace(view, levels=(Level(height, width, read),))


class Stainer:
    """A stainer with its preprocessing, ready to run."""

    def __init__(
        self,
        source: ModelSource,
        *,
        precision: str = "auto",
        processor: BitStainerImageProcessor | None = None,
        export: bool = True,
        team: Team = ALONE,
    ) -> None:
        model = load_model(source, STAINER)
        self.config, self.device, self.team = model.config, model.device, team
        self.processor = processor or load_stainer_processor(model)
        self.sha256 = model_sha256(model, self.processor)
        self.precision = resolve_precision(precision, self.device)
        name = model.name_or_path or "the model"
        if self.precision == "int8" and not isinstance(self.config, BitStainerConfig | CompactStainerConfig):
            raise InputError(f"{name}: is a baseline, which has no int8 form. Leave --precision out.")
        if len(self.processor.context_offsets) != getattr(self.config, "context_slices", 0):
            raise InputError(f"{name}: its preprocessor_config.json is missing or another model's. Copy it in.")
        export &= not isinstance(self.config, CycleDiffusionConfig)  # A sampler's loop is no graph.
        self.routes = Routes(model, self.processor, self.precision, self.sha256, export)

    def view(self, image: Image, window: np.ndarray | None = None) -> tuple[Image, dict[str, Any]]:
        """What the network reads, and what was found on the way. With a `window`, nothing more is measured."""
        if self.processor.context_offsets and image.depth > 1:
            image.require_z_step()
        view, measured = stainer_view(image, self.processor, self.config.mpp, self.device, window)
        backwards = runs_backwards(view, self.processor)
        unlike = differences(view, self.processor.usual) if window is None else []
        if backwards and window is None:
            note(f"{image.source}: its slices run the other way than those of training, and are read so.")
        if unlike:
            note(
                f"{image.source}: is unlike the training data, with {' and '.join(unlike)}, so the stain may be "
                "wrong. Check --mpp and --channels, or train on volumes like it."
            )
        found = {"window": measured, "backwards": backwards, "unlike_training": unlike}
        return with_context(remembered(view, self.processor), self.processor, backwards=backwards), found

    def _grid(self, view: Image) -> tuple[Image, BlendAxis, BlendAxis]:
        """Tiles start at multiples of the network's stride, as its result depends on where in that a pixel falls."""
        stride, overlap = getattr(self.config, "size_multiple", 1), getattr(self.config, "tile_overlap", 0.1)
        view = _padded(view, stride)
        down, across = (
            blend_axis(length, self.config.tile_size, min_overlap=overlap, stride=stride)
            for length in (view.height, view.width)
        )
        return view, down, across

    def network(self, view: Image, *, repeats: float = 1) -> Network:
        """For so many passes over views of this size."""
        view, down, across = self._grid(view)
        count = repeats * view.depth * len(down.starts) * len(across.starts)
        return self.routes.fastest(view, (down.size, across.size), count)

    def bands(
        self,
        view: Image,
        height: int,
        width: int,
        *,
        network: Network | None = None,
        slices: Sequence[int] | None = None,
        description: str | None = "Staining",
    ) -> Iterator[np.ndarray]:
        """Stain a `view` onto a grid of `height` by `width`: (h, X, 3) uint8 bands that run down each slice."""
        run, (tiled, down, across) = network or self.network(view), self._grid(view)
        places = [(z, y) for z in (range(view.depth) if slices is None else slices) for y in down.starts]
        weights = full_weights(view.height, height), full_weights(view.width, width)

        def stain_rows(own: Sequence[tuple[int, int]]) -> Iterator[Tensor]:
            count = 4 if self.device.type == "cuda" else 2
            for band in map_ahead(lambda at: tiled.read(at[1], 0, down.size, tiled.width, z=at[0]), own, workers=count):
                row = self._tile_row(run, band, across)[..., : view.width]
                yield row if self.team.size == 1 else row.cpu()

        with progress(description if self.team.writes else None, len(places) * len(across.starts), "tile") as advance:
            rows = counted(self.team.share(stain_rows, places), advance, len(across.starts))
            for _ in range(len(places) // len(down.starts)):
                blended = self._blend_down(islice(rows, len(down.starts)), down, view)
                if (view.height, view.width) == (height, width):
                    yield from (band.round().byte().cpu().numpy() for band in blended)
                else:
                    resampled = resample_bands((band.cpu().numpy() for band in blended), *weights)
                    yield from (to_dtype(band, np.dtype(np.uint8)) for band in resampled)

    def _tile_row(self, network: Network, band: np.ndarray, across: BlendAxis) -> Tensor:
        """One (h, X, 1 + K) band stained and blended sideways, as (3, h, X)."""
        pixels = torch.tensor(np.moveaxis(band, -1, 0), dtype=torch.float32, device=self.device)
        weights = torch.from_numpy(across.weights).to(self.device)
        row = torch.zeros(3, *pixels.shape[1:], device=self.device)
        for first in range(0, len(across.starts), ROW_TILES):
            starts = across.starts[first : first + ROW_TILES]
            stained = network(torch.stack([pixels[..., x : x + across.size] for x in starts]))
            for x, tile, weight in zip(starts, stained, weights[first:], strict=False):
                row[..., x : x + across.size].addcmul_(tile, weight)
        return row

    def _blend_down(self, rows: Iterator[Tensor], down: BlendAxis, view: Image) -> Iterator[Tensor]:
        """Blend one slice's overlapping rows of tiles into finished (h, X, 3) bands, from 0 to 255."""
        carried = torch.zeros(3, 0, 1)
        finished = np.diff([*down.starts, view.height]).tolist()
        for row, weight, count in zip(rows, torch.from_numpy(down.weights), finished, strict=True):
            check_finite(row, view.source, self.precision)
            row *= 255 * weight[:, None].to(row.device)
            row[:, : carried.shape[1]] += carried.to(row.device)
            carried = row[:, count:]
            yield row[:, :count].permute(1, 2, 0).contiguous()
