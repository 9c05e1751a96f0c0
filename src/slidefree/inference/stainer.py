"""Volumes to virtual H&E, streamed in bands of blended tiles."""

import hashlib
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from slidefree.errors import InputError
from slidefree.imaging import Image
from slidefree.imaging.resample import full_weights, resample_bands, to_dtype
from slidefree.imaging.tiling import BlendAxis, blend_axis
from slidefree.inference import graphs
from slidefree.inference.loading import STAINER, ModelSource, load_model, load_stainer_processor, model_sha256
from slidefree.inference.precision import autocast, check_finite, resolve_precision
from slidefree.inference.quantize import with_integer_convolutions
from slidefree.inference.stain_input import stainer_view
from slidefree.models import BitStainerConfig, BitStainerImageProcessor
from slidefree.parallel import map_ahead
from slidefree.progress import progress

# Exporting a graph pays from about four tiles of the paper's generator. Work goes with pixels times width squared.
# The rule ignores the cache, so that the first run and a rerun take the same route to the same bits.
GRAPH_MIN_WORK = 4 * 512**2 * 48**2
GPU_BATCH_PIXELS = 8 * 512**2

Network = Callable[[Tensor], Tensor]


class _Images(nn.Module):
    """The model with a bare tensor as its output, for export."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.model(pixel_values=pixel_values).images


class Stainer:
    """A stainer with its preprocessing, ready to run."""

    def __init__(
        self,
        source: ModelSource,
        *,
        precision: str = "auto",
        processor: BitStainerImageProcessor | None = None,
        export: bool = True,
    ) -> None:
        model = load_model(source, STAINER)
        self.config, self.device, self.module = model.config, model.device, _Images(model)
        self.processor = processor or load_stainer_processor(model)
        self.export = export and not hasattr(self.config, "sampling_steps")  # A sampler's loop is no graph.
        self.sha256 = model_sha256(model, self.processor)
        self.precision = resolve_precision(precision, self.device)
        if self.precision == "int8" and not isinstance(self.config, BitStainerConfig):
            raise InputError(f"{model.name_or_path}: is a baseline, which has no int8 form. Leave --precision out.")

    def view(self, image: Image) -> tuple[Image, list[float] | None]:
        return stainer_view(image, self.processor, self.config.mpp, self.device)

    def bands(
        self, view: Image, height: int, width: int, *, description: str | None = "Staining"
    ) -> Iterator[np.ndarray]:
        """Stain a `view` onto a grid of `height` by `width`: (h, X, 3) uint8 bands that run down each slice."""
        down, across = (blend_axis(length, self.config.tile_size) for length in (view.height, view.width))
        count = view.depth * len(down.starts) * len(across.starts)
        network = self._network(view, (down.size, across.size), count)
        places = ((z, y) for z in range(view.depth) for y in down.starts)
        inputs = map_ahead(lambda place: view.read(place[1], 0, down.size, view.width, z=place[0]), places, workers=2)
        weights = full_weights(view.height, height), full_weights(view.width, width)
        with progress(description, count, "tile") as advance:
            for _ in range(view.depth):
                rows = (self._tile_row(network, band, across, advance) for band in islice(inputs, len(down.starts)))
                blended = self._blend_down(rows, down, view.source)
                if (view.height, view.width) == (height, width):
                    yield from (band.round().byte().cpu().numpy() for band in blended)
                else:
                    resampled = resample_bands((band.cpu().numpy() for band in blended), *weights)
                    yield from (to_dtype(band, np.dtype(np.uint8)) for band in resampled)

    def _network(self, view: Image, tile: tuple[int, int], count: int) -> Network:
        """The fastest route for `count` tiles of this shape."""
        shape = (1, 3, *tile)
        if self.precision == "int8":
            boxes = view.sample_boxes(self.config.tile_size, 4)
            corners = [(z, min(y, view.height - tile[0]), min(x, view.width - tile[1])) for z, y, x, _, _ in boxes]
            samples = np.stack([view.read(y, x, *tile, z=z)[..., 0] for z, y, x in corners])
            module = with_integer_convolutions(self.module, self.processor.stack(torch.from_numpy(samples)))
            key = self.sha256 + hashlib.sha256(samples.data).hexdigest()
            return graphs.compile_graph(module, shape, bf16=False, weights_key=key)
        pays = count * tile[0] * tile[1] * self.config.widths[0] ** 2 >= GRAPH_MIN_WORK
        native = self.precision in ("fp32", resolve_precision("auto", self.device))
        if self.device.type == "cpu" and self.export and pays and native and graphs.available():
            return graphs.compile_graph(self.module, shape, bf16=self.precision == "bf16", weights_key=self.sha256)
        return self._eager

    def _eager(self, pixel_values: Tensor) -> Tensor:
        with torch.no_grad(), autocast(self.precision, self.device):
            return self.module(pixel_values)

    def _tile_row(
        self, network: Network, band: np.ndarray, across: BlendAxis, advance: Callable[[int], object]
    ) -> Tensor:
        """One (h, X, 1) band stained and blended sideways, as (3, h, X)."""
        pixels = torch.tensor(band[..., 0], dtype=torch.float32, device=self.device)
        weights = torch.from_numpy(across.weights).to(self.device)
        row = torch.zeros(3, *pixels.shape, device=self.device)
        batch = max(1, GPU_BATCH_PIXELS // (len(pixels) * across.size)) if self.device.type == "cuda" else 1
        for first in range(0, len(across.starts), batch):
            starts = across.starts[first : first + batch]
            stained = network(self.processor.stack(torch.stack([pixels[:, x : x + across.size] for x in starts])))
            for x, tile, weight in zip(starts, stained, weights[first:], strict=False):
                row[..., x : x + across.size].addcmul_(tile, weight)
            advance(len(starts))
        return row

    def _blend_down(self, rows: Iterator[Tensor], down: BlendAxis, source: str) -> Iterator[Tensor]:
        """Blend one slice's overlapping rows of tiles into finished (h, X, 3) bands, from 0 to 255."""
        carried = torch.zeros(3, 0, 1, device=self.device)
        finished = np.diff([*down.starts, down.starts[-1] + down.size]).tolist()
        for row, weight, count in zip(rows, torch.from_numpy(down.weights).to(self.device), finished, strict=True):
            check_finite(row, source, self.precision)
            row *= 255 * weight[:, None]
            row[:, : carried.shape[1]] += carried
            carried = row[:, count:]
            yield row[:, :count].permute(1, 2, 0).contiguous()
