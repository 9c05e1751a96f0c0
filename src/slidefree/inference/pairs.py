"""Embedding the two sides of paired tiles, scaled as `embed` scales a slide's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidefree.errors import InputError
from slidefree.inference.encoder import Encoder
from slidefree.inference.precision import check_finite
from slidefree.models import SimplerImageProcessor


def scaled_tiles(rows: Sequence[dict[str, Any]], side: str, processor: SimplerImageProcessor) -> Tensor:
    """One side of dataset rows as (N, 3, H, W), each through its own slide's window."""
    modality = "he" if side == "he" else "fluorescence"
    try:
        tiles = [processor.scale(row[side][None], np.array(row[f"{side}_window"]), modality) for row in rows]
    except ValueError as error:
        raise InputError(
            f"{rows[0]['slide']}: {error}. Build the dataset with --channels, or train with --channel-map."
        ) from None
    if len({tile.dtype for tile in tiles}) > 1:
        tiles = [tile / 255 if tile.dtype == torch.uint8 else tile for tile in tiles]
    return torch.cat(tiles)


def embed_rows(encoder: Encoder, rows: Sequence[dict[str, Any]], side: str) -> np.ndarray:
    features = encoder(encoder.processor.resize_tiles(scaled_tiles(rows, side, encoder.processor))).cpu()
    check_finite(features, encoder.name, encoder.precision)
    return features.numpy()
