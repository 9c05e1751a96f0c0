"""Training passes through a stock DINOv2 backbone that skip the work whose result nobody uses."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Dinov2Model


def _residual(x: Tensor, branch: Callable[[Tensor], Tensor], drop: float) -> Tensor:
    """Stochastic depth. The stock layer computes every sample and then zeroes the dropped ones."""
    count = max(1, round(len(x) * (1 - drop)))
    if count == len(x):
        return x + branch(x)
    kept = torch.randperm(len(x))[:count].to(x.device, non_blocking=True)
    return x.index_add(0, kept, branch(x.index_select(0, kept)).to(x.dtype), alpha=len(x) / count)


def _block(layer: nn.Module, drop: float, class_only: bool, x: Tensor) -> Tensor:
    part = layer.get_submodule

    def attend(x: Tensor) -> Tensor:
        mixed = part("attention")(part("norm1")(x))
        return part("layer_scale1")(mixed[0] if isinstance(mixed, tuple) else mixed)  # By transformers' version.

    x = _residual(x, attend, drop)
    return _residual(x[:, :1] if class_only else x, lambda x: part("layer_scale2")(part("mlp")(part("norm2")(x))), drop)


def stem(backbone: Dinov2Model, pixel_values: Tensor, blocks: int) -> Tensor:
    """The tokens after the first `blocks` blocks. Where those are frozen, student and teacher share them."""
    x = backbone.embeddings(pixel_values)
    for layer in backbone.encoder.layer[:blocks]:
        x = _block(layer, 0, False, x)
    return x


class Crown(NamedTuple):
    tokens: Tensor  # (N, 1 + T, D), the `last_hidden_state`. With `class_only` it may be cut to (N, 1, D).
    looks: Tensor | None  # The log attention of the layout's regions.


def crown(
    backbone: Dinov2Model, x: Tensor, blocks: int, *, class_only: bool = False, layout: nn.Module | None = None
) -> Crown:
    """The rest of the pass, from a `stem` on."""
    layers, drop = backbone.encoder.layer[blocks:], backbone.config.drop_path_rate * backbone.training
    for layer in layers:
        block = partial(_block, layer, drop, class_only and layout is None and layer is layers[-1])
        x = (
            checkpoint(block, x, use_reentrant=False)
            if backbone.training and layer.gradient_checkpointing
            else block(x)
        )
    x, looks = (x, None) if layout is None else layout(x)
    return Crown(backbone.layernorm(x), looks)
