"""Tiles of a slide to feature vectors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slidefree.errors import InputError
from slidefree.imaging import Image
from slidefree.imaging.tissue import Tissue
from slidefree.inference.loading import ModelSource, load_encoder_processor, load_model, model_sha256
from slidefree.inference.precision import autocast, check_finite, resolve_precision
from slidefree.inference.quantize import with_integer_linears
from slidefree.models import SimplerImageProcessor
from slidefree.parallel import map_ahead

WINDOW_TILES, WINDOW_PIXELS = 256, 1 << 22  # A slide's window is measured on at most so many.


@dataclass(frozen=True)
class SlideTiles:
    """The tiles of one slide, and how to scale them."""

    image: Image
    tissue: Tissue
    coords: np.ndarray  # (N, 2) level-0 (x, y).
    extent: int  # Level-0 pixels per tile side.

    def read(self, x: int, y: int, side: int) -> np.ndarray:
        """One tile in stored values, from the coarsest level that has `side` pixels for it."""
        level = self.image.level_for(self.extent / side)
        scale = self.image.levels[level].width / self.image.width
        size, fill = round(self.extent * scale), self.tissue.background
        return self.image.read(round(y * scale), round(x * scale), size, size, level=level, fill=fill)

    def window(self, processor: SimplerImageProcessor, side: int) -> np.ndarray:
        """The slide's (2, C) intensity window, from tissue tiles spread over it."""
        if self.tissue.modality == "he" and self.image.dtype == np.uint8:
            return processor.measure_window(np.zeros((1, self.image.channels), np.uint8), "he")
        chosen = np.unique(np.linspace(0, len(self.coords) - 1, WINDOW_TILES).astype(int))

        def pixels(corner: list[int]) -> np.ndarray:
            flat = self.read(corner[0], corner[1], side).reshape(-1, self.image.channels)
            return flat[:: (len(flat) * len(chosen) // WINDOW_PIXELS) | 1].copy()

        sample = np.concatenate(list(map_ahead(pixels, self.coords[chosen].tolist())))
        return processor.measure_window(sample, self.tissue.modality, rgb=self.image.rgb)


class Encoder:
    """An image encoder with its preprocessing, ready to run."""

    def __init__(self, source: ModelSource, *, precision: str = "auto", trust_remote_code: bool = False) -> None:
        model = load_model(source, stainer=False, trust_remote_code=trust_remote_code)
        self.name, self.config, self.device = model.name_or_path or "the model", model.config, model.device
        self.processor = load_encoder_processor(model)
        self.sha256 = model_sha256(model, self.processor)
        self.precision = resolve_precision(precision, self.device)
        tower = getattr(model, "vision_model", model)  # CLIP and its kin also hold a text model.
        if "pixel_values" not in (tower.main_input_name, *tower.forward.__code__.co_varnames):
            raise InputError(
                f"{self.name}: is a {model.config.model_type} model, which takes no images. Check --model."
            )
        self.model = with_integer_linears(tower) if self.precision == "int8" else tower
        # On a CPU a small batch stays in the cache and is faster.
        self.batch_size = 128 if self.device.type == "cuda" else 8

    @torch.inference_mode()
    def __call__(self, tiles: Tensor) -> Tensor:
        """(N, D) float32 features on the device, from the processor's scaled and resized (N, 3, H, W) tiles."""
        pixel_values = self.processor.standardize(tiles.to(self.device, non_blocking=True))
        with autocast(self.precision, self.device):
            output = self.model(pixel_values=pixel_values)
        pooled = getattr(output, "pooler_output", None)
        return (output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1).float()

    def width(self) -> int:
        """The length of a feature vector."""
        return int(self(torch.zeros(1, 3, self.processor.size["height"], self.processor.size["width"])).shape[1])

    def check_channels(self, image: Image, modality: str) -> None:
        try:
            self.processor.mixing(image.channels, modality)
        except ValueError as error:
            raise InputError(
                f"{image.source}: {error}. Choose with --channels from: {image.channel_listing()}."
            ) from None

    def embed(self, tiles: SlideTiles, window: np.ndarray, side: int) -> Iterator[np.ndarray]:
        """Batches of (n, D) features, in the order of the tiles. Threads decode the next while the model runs."""

        def prepare(corners: np.ndarray) -> Tensor:
            scaled = (
                self.processor.scale(tiles.read(x, y, side)[None], window, tiles.tissue.modality)
                for x, y in corners.tolist()
            )
            batch = torch.cat([self.processor.resize_tiles(tile) for tile in scaled])
            return batch.pin_memory() if self.device.type == "cuda" else batch

        batches = (tiles.coords[i : i + self.batch_size] for i in range(0, len(tiles.coords), self.batch_size))
        for batch in map_ahead(prepare, batches, workers=None if self.device.type == "cuda" else 1):
            features = self(batch).cpu()
            check_finite(features, tiles.image.source, self.precision)
            yield features.numpy()
