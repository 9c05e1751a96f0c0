"""The fastest way to run a stainer on tiles of one shape."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slidefree.imaging import Image
from slidefree.inference import graphs
from slidefree.inference.batches import Backoff
from slidefree.inference.precision import autocast, is_native
from slidefree.inference.quantize import with_integer_convolutions
from slidefree.models import BitStainerImageProcessor

# Exporting a graph pays from about four tiles of the paper's generator, whose work goes with its pixels and weights.
# The rule ignores the cache, so that the first run and a rerun take the same route to the same bits.
GRAPH_MIN_WORK = 4 * 512**2 * 32e6
GPU_BATCH_PIXELS = 8 * 512**2
STYLE_TILES, RANGE_TILES = 16, 4

Network = Callable[[Tensor], Tensor]  # From (N, 1 + K, h, w) slices with their neighbours to (N, 3, h, w) in [0, 1].


def model_inputs(processor: BitStainerImageProcessor, slices: Tensor) -> dict[str, Tensor]:
    context = {"context_values": slices[:, 1:]} if slices.shape[1] > 1 else {}
    return {"pixel_values": processor.stack(slices[:, 0])} | context


class _Images(nn.Module):
    """The model with bare tensors in and out, for export."""

    def __init__(self, model: nn.Module, processor: BitStainerImageProcessor) -> None:
        super().__init__()
        self.model, self.processor = model, processor

    def forward(self, slices: Tensor, style: Tensor | None = None) -> Tensor:
        return self.model(**model_inputs(self.processor, slices), **{} if style is None else {"style": style}).images


@dataclass(frozen=True)
class Routes:
    model: Any
    processor: BitStainerImageProcessor
    precision: str
    weights_key: str
    export: bool

    def fastest(self, view: Image, tile: tuple[int, int], count: float) -> Network:
        """For `count` tiles of this shape from `view`, which also gives the style and the integers' ranges."""
        device, module, style = self.model.device, _Images(self.model, self.processor), []
        if getattr(self.model.config, "volume_style", False) and count > 1:
            with torch.no_grad():
                samples = self._samples(view, tile, STYLE_TILES).split(1)
                styles = [self.model(**model_inputs(self.processor, sample)).style for sample in samples]
            style = [torch.cat(styles).mean(0, keepdim=True)]
        shapes = [(1, view.channels, *tile), *(tuple(each.shape) for each in style)]
        pays = count * tile[0] * tile[1] * self.model.num_parameters() >= GRAPH_MIN_WORK
        run: Callable[..., Tensor] = partial(self._eager, module)
        if self.precision == "int8":
            ranges = self._samples(view, tile, RANGE_TILES)
            key = self.weights_key + hashlib.sha256(ranges.contiguous().numpy().data).hexdigest()
            run = graphs.compile_graph(with_integer_convolutions(module, ranges), shapes, bf16=False, weights_key=key)
        elif device.type == "cpu" and self.export and pays and is_native(self.precision, device) and graphs.available():
            run = graphs.compile_graph(module, shapes, bf16=self.precision == "bf16", weights_key=self.weights_key)
        elif device.type == "cpu" and tile[0] * tile[1] < 256**2:  # Small tiles alone leave a CPU idle.
            return Backoff(lambda slices: run(slices, *style), 256**2 // (tile[0] * tile[1]))
        batch = max(1, GPU_BATCH_PIXELS // (tile[0] * tile[1])) if device.type == "cuda" else 1
        return Backoff(lambda slices: run(slices, *style), batch)

    def _eager(self, module: nn.Module, *inputs: Tensor) -> Tensor:
        with torch.no_grad(), autocast(self.precision, self.model.device):
            return module(*inputs)

    def _samples(self, view: Image, tile: tuple[int, int], count: int) -> Tensor:
        boxes = view.sample_boxes(self.model.config.tile_size, count)
        corners = [(z, min(y, view.height - tile[0]), min(x, view.width - tile[1])) for z, y, x, _, _ in boxes]
        tiles = np.stack([view.read(y, x, *tile, z=z) for z, y, x in corners], dtype=np.float32)
        return torch.from_numpy(tiles).permute(0, 3, 1, 2).to(self.model.device)
