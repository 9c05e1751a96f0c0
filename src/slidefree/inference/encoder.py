"""Tiles of a slide to feature vectors."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from slidefree.errors import InputError
from slidefree.imaging import Image
from slidefree.imaging.slide_tiles import SlideTiles
from slidefree.inference.batches import Backoff
from slidefree.inference.linears import ON_AVX512, with_exact_patches, with_onednn_linears
from slidefree.inference.loading import (
    ENCODER,
    ModelSource,
    load_encoder_processor,
    load_model,
    model_sha256,
    tensor_digests,
    weights_sha256,
)
from slidefree.inference.precision import HALF_TYPES, autocast, check_finite, is_native, resolve_precision
from slidefree.inference.quantize import textures, with_integer_linears
from slidefree.inference.team import ALONE, Team
from slidefree.models import SimplerImageProcessor
from slidefree.parallel import map_ahead


class Encoder:
    """An image encoder with its preprocessing, ready to run."""

    def __init__(
        self,
        source: ModelSource,
        *,
        precision: str = "auto",
        trust_remote_code: bool = False,
        processor: SimplerImageProcessor | None = None,
    ) -> None:
        model = load_model(source, ENCODER, trust_remote_code=trust_remote_code)
        self.name, self.config, self.device = model.name_or_path or "the model", model.config, model.device
        self.processor = processor or load_encoder_processor(model)
        self._loaded, self.batch_size = model, 128 if self.device.type == "cuda" else 8
        self.precision = resolve_precision(precision, self.device)
        tower = getattr(model, "vision_model", model)  # CLIP and its kin also hold a text model.
        if "pixel_values" not in (tower.main_input_name, *tower.forward.__code__.co_varnames):
            raise InputError(
                f"{self.name}: is a {model.config.model_type} model, which takes no images. Check --model."
            )
        self.model = tower = with_exact_patches(tower, self.device) if self.precision in HALF_TYPES else tower
        if self.precision == "int8":
            self.model = with_integer_linears(
                tower, self.processor.standardize(textures(self.processor.size["height"]))
            )
        elif self.device.type == "cpu" and ON_AVX512 and is_native(self.precision, self.device):
            self.model = with_onednn_linears(tower, HALF_TYPES.get(self.precision, torch.float32))
        self._backoff = Backoff(self._features, self.batch_size)

    @cached_property
    def _digests(self) -> list[bytes]:
        return tensor_digests(self._loaded)

    @cached_property
    def sha256(self) -> str:
        return model_sha256(self._loaded, self.processor, self._digests)

    @cached_property
    def identity(self) -> str:
        """What decides the features, in every release."""
        own = self.processor
        settings = json.dumps([own.size, own.image_mean, own.image_std, own.channel_map, own.percentiles, own.gamma])
        return weights_sha256(self._digests, settings.encode())

    @property
    def short_name(self) -> str:
        """A Hub name, or a folder's without its path."""
        return Path(self.name).resolve().name if Path(self.name).exists() else self.name

    def __call__(self, tiles: Tensor) -> Tensor:
        """(N, D) float32 features on the device, from the processor's scaled and resized (N, 3, H, W) tiles."""
        return self._backoff(tiles)

    @torch.inference_mode()
    def _features(self, tiles: Tensor) -> Tensor:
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

    def prepare(self, tiles: SlideTiles, window: np.ndarray, corners: np.ndarray) -> Tensor:
        """The tiles at the (N, 2) `corners`, scaled and resized."""
        processor, modality = self.processor, tiles.tissue.modality
        scaled = (processor.scale(tiles.read(x, y)[None], window, modality) for x, y in corners.tolist())
        batch = torch.cat([processor.resize_tiles(tile) for tile in scaled])
        return batch.pin_memory() if self.device.type == "cuda" else batch

    def embed(self, tiles: SlideTiles, window: np.ndarray, team: Team = ALONE) -> Iterator[np.ndarray]:
        """Batches of (n, D) features, in the order of the tiles. Threads decode the next while the model runs."""

        def work(batches: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
            workers = None if self.device.type == "cuda" else 1
            for batch in map_ahead(partial(self.prepare, tiles, window), batches, workers=workers):
                features = self(batch).cpu()
                check_finite(features, tiles.image.source, self.precision)
                yield features.numpy()

        starts = range(0, len(tiles.coords), self.batch_size)
        return team.share(work, [tiles.coords[i : i + self.batch_size] for i in starts])
