"""From H&E or fluorescence pixels of any depth to the encoder's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import BaseImageProcessor, BatchFeature

from .augmentation_simpler import Augmentation, Views, make_views
from .intensity import (
    MODALITIES,
    SLIDE_PERCENTILES,
    SavesIntensityModule,
    apply_window,
    as_array,
    channel_matrix,
    full_scale_window,
    slide_window,
)

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class SimplerImageProcessor(SavesIntensityModule, BaseImageProcessor):
    """Scales, maps the channels onto three, resizes the whole tile and normalises.

    Args:
        size: The encoder's input side, as a number or as `{"height": ..., "width": ...}`.
        channel_map: (3, N) weights that mix the N scaled fluorescence channels. Without it one channel is
            repeated, two get their mean as a third, three pass unchanged and more are refused.
        percentiles: The ends of a fluorescence channel's window.
        gamma: The power of scaled fluorescence. Below 1 it lifts the faint structures that H&E shows plainly.
    """

    def __init__(
        self,
        size: int | dict[str, int] = 224,
        image_mean: Sequence[float] = IMAGENET_MEAN,
        image_std: Sequence[float] = IMAGENET_STD,
        channel_map: Sequence[Sequence[float]] | None = None,
        percentiles: Sequence[float] = SLIDE_PERCENTILES,
        gamma: float = 1.0,
        **kwargs: Any,
    ) -> None:
        # A stock processor's file resizes and then crops. We resize straight to the crop, and keep the whole tile.
        crop = kwargs.pop("crop_size", None)
        size = crop if crop and kwargs.get("do_center_crop") else size
        super().__init__(**kwargs)
        side = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
        self.size = {"height": side, "width": side}
        self.image_mean, self.image_std = list(image_mean), list(image_std)
        self.channel_map = None if channel_map is None else np.asarray(channel_map, float).tolist()
        self.percentiles, self.gamma = list(percentiles), gamma
        if self.channel_map is not None and (np.ndim(self.channel_map) != 2 or len(self.channel_map) != 3):
            raise ValueError(f"channel_map has shape {np.shape(self.channel_map)}; give three rows of N weights.")

    def to_dict(self) -> dict[str, Any]:
        """Saved under the name of DINOv2's stock processor, which then treats 8-bit RGB as we do, with no prompt."""
        stock = {"do_resize": True, "resample": 2, "do_center_crop": False, "do_rescale": True, "do_normalize": True}
        return {**super().to_dict(), **stock, "image_processor_type": "BitImageProcessor"}

    def mixing(self, channels: int, modality: str) -> np.ndarray:
        return channel_matrix(channels, None if modality == "he" else self.channel_map)

    def scale(self, tiles: np.ndarray, window: np.ndarray, modality: str) -> Tensor:
        """(N, H, W, C) stored pixels as (N, 3, H, W): float32 in [0, 1], or uint8 where they already are RGB."""
        if tiles.dtype != np.uint8 or tiles.shape[-1] != 3 or modality != "he" or (window != [[0], [255]]).any():
            scaled = apply_window(tiles, window) ** (1 if modality == "he" else self.gamma)
            tiles = scaled @ self.mixing(tiles.shape[-1], modality).T
        return torch.from_numpy(np.require(tiles, requirements=("C", "W"))).permute(0, 3, 1, 2)

    def resize_tiles(self, tiles: Tensor) -> Tensor:
        size = self.size["height"], self.size["width"]
        return tiles if tiles.shape[-2:] == size else F.interpolate(tiles, size, mode="bilinear", antialias=True)

    def standardize(self, tiles: Tensor) -> Tensor:
        """The output of `scale`, on any device, as the encoder's float32 input."""
        mean, std = (torch.tensor(x, device=tiles.device)[:, None, None] for x in (self.image_mean, self.image_std))
        return ((tiles / 255 if tiles.dtype == torch.uint8 else tiles) - mean) / std

    def augment(self, he: Tensor, sim: Tensor, settings: Augmentation, draws: Tensor | None = None) -> Views:
        """Normalised training crops of (B, 3, H, W) registered tiles from `scale`, made on their device.

        Args:
            draws: (B, *settings.draws_shape) uniform numbers that decide every crop. By default torch draws them.
        """
        draws = torch.rand(len(he), *settings.draws_shape) if draws is None else draws
        he, sim = (tiles / 255 if tiles.dtype == torch.uint8 else tiles for tiles in (he, sim))
        return Views(*map(self.standardize, make_views(he, sim, self.size["height"], settings, draws.to(he.device))))

    def preprocess(
        self,
        images: Any,
        *,
        modality: str | None = None,
        window: Any = None,
        input_data_format: str | None = None,
        return_tensors: str | None = "pt",
    ) -> BatchFeature:
        """Prepare one tile, or a list or 4D array of tiles of one slide.

        Args:
            images: Pillow images, arrays or tensors, (H, W), (H, W, C) or (C, H, W).
            modality: "he" or "fluorescence". By default three or four 8-bit channels are a colour picture and
                stay as they are, as does any picture whose background is bright. The rest is fluorescence.
            window: (2, C) low and high ends, measured on the whole slide. By default it is measured
                on all the tiles given together, never on each.
            input_data_format: "channels_first" or "channels_last". By default the shorter end holds the channels.
        """
        many = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
        tiles = [_channels_last(as_array(image), input_data_format) for image in (images if many else [images])]
        if modality != "fluorescence":
            tiles = [_on_white(tile) for tile in tiles]
        pixels = np.concatenate([tile.reshape(-1, tile.shape[-1]) for tile in tiles])
        modality = modality or ("he" if _is_colour_picture(pixels) else "fluorescence")
        if modality not in MODALITIES:
            raise ValueError(f"modality is {modality!r}; choose one of {', '.join(MODALITIES)}.")
        rgb = pixels.dtype == np.uint8 and pixels.shape[-1] == 3
        if window is None:
            window = slide_window(pixels, modality, rgb=rgb, percentiles=self.percentiles)
        ends = np.reshape(window, (2, -1))
        batch = [self.standardize(self.resize_tiles(self.scale(tile[None], ends, modality))) for tile in tiles]
        return BatchFeature({"pixel_values": torch.cat(batch).contiguous().numpy()}, tensor_type=return_tensors)


def _channels_last(tile: np.ndarray, data_format: str | None) -> np.ndarray:
    if tile.ndim not in (2, 3):
        raise ValueError(f"A tile has shape {tile.shape}; give (H, W), (H, W, C) or (C, H, W).")
    first = data_format == "channels_first" if data_format else tile.shape[0] < tile.shape[-1]
    return np.moveaxis(tile, 0, -1) if tile.ndim == 3 and first else np.atleast_3d(tile)


def _on_white(tile: np.ndarray) -> np.ndarray:
    if tile.dtype != np.uint8 or tile.shape[-1] != 4:
        return tile
    return np.where(tile[..., 3:] > 0, tile[..., :3], np.uint8(255))


def _is_colour_picture(pixels: np.ndarray) -> bool:
    if pixels.shape[-1] != 3:
        return False
    return pixels.dtype == np.uint8 or np.median(apply_window(pixels, full_scale_window(pixels)).min(-1)) > 0.3


SimplerImageProcessor.register_for_auto_class()
