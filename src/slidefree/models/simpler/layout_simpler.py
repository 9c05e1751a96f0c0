"""Tells the class token where in a tile things lie. It is trained as a small head, and saved as stock blocks.

Patch tokens soon learn what both modalities show. A pretrained class token ignores where they lie, and a short run does
not teach it otherwise, so it confuses tiles of like tissue.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_simpler import SimplerConfig

GAIN = 3.0  # About what makes a region's code stand out from what the class token already holds.
LAYOUT_SHARE = 2 / 3  # Of the aligned features.


def layout_fields(config: SimplerConfig, side: int, aligned: int) -> tuple[int, int]:
    """The side of the grid, lowered until each region has a feature, and the features of all regions."""
    room = int(LAYOUT_SHARE * aligned)
    side = min(side, math.isqrt(room))
    if side < 2:
        return 0, 0
    return side, side**2 * min(room // side**2, config.hidden_size // config.num_attention_heads)


def region_targets(side: int, patches: int) -> Tensor:
    """(side², 1 + patches²): the attention that each region should pay to the class token, and to each patch."""
    centres, places = ((torch.arange(count) + 0.5) / count for count in (side, patches))
    along = (-0.5 * (3 * side * (centres[:, None] - places)).square()).softmax(1)
    return F.pad(torch.kron(along, along), (1, 0))


class Layout(nn.Module):
    """One attention head for each region of a grid. Each writes a short code of its region to features of its own."""

    writing: Tensor  # (D, regions, code): a region counts by how it differs from the tile's mean, the slide's look.

    def __init__(self, config: SimplerConfig) -> None:
        super().__init__()
        self.regions, self.eps = config.layout_side**2, config.layer_norm_eps
        self.where = nn.Linear(config.hidden_size, self.regions, bias=False)
        self.what = nn.Linear(config.hidden_size, config.layout_size // self.regions, bias=False)
        nn.init.zeros_(self.what.weight)
        self.heads = config.num_attention_heads
        self.blocks = [slice(first, first + self.heads) for first in range(0, self.regions, self.heads)]
        contrast = torch.kron(torch.eye(self.regions) - 1 / self.regions, torch.eye(self.what.out_features))
        writing = F.pad(GAIN * contrast, (0, 0, 0, config.hidden_size - len(contrast)))
        self.register_buffer("writing", writing.unflatten(1, (self.regions, -1)), persistent=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(N, 1 + T, D) tokens with the codes added to the class token, and the (N, regions, 1 + T) log attention."""
        added, looks = torch.zeros_like(x[:, :1], dtype=torch.float32), []
        with torch.autocast(x.device.type, enabled=False):
            for block in self.blocks:  # A stock block adds to every token, and the next block sees that.
                normed = F.layer_norm(x + added, x.shape[-1:], eps=self.eps)
                looks.append((self.where.weight[block] @ normed.mT).log_softmax(-1))
                codes = self.what(looks[-1].exp() @ normed).flatten(1)
                added = added + F.linear(codes, self.writing[:, block].flatten(1))[:, None]
        return torch.cat([x[:, :1] + added, x[:, 1:]], 1), torch.cat(looks, 1)

    @torch.no_grad()
    def as_blocks(self, like: nn.Module) -> list[nn.Module]:
        """Copies of the stock block `like` that give the same class token. Their MLPs do nothing."""
        layers, heads, (code, size) = [], self.heads, self.what.weight.shape
        for block in self.blocks:
            layers.append(layer := copy.deepcopy(like))
            for parameter in layer.parameters():
                parameter.zero_()
            for name in ("norm1.weight", "norm1.bias", "layer_scale1.lambda1"):
                layer.get_parameter(name).fill_(1)
            # The norm's output now has a mean of one. The queries read that, and keys and values must not.
            where, what = (rows - rows.mean(1, keepdim=True) for rows in (self.where.weight[block], self.what.weight))
            query, key, value, output = (
                part.weight for part in layer.get_submodule("attention").modules() if isinstance(part, nn.Linear)
            )
            used = slice(len(where))
            query.view(heads, -1, size)[used, 0] = (size // heads) ** 0.5 / size
            key.view(heads, -1, size)[used, 0] = where
            value.view(heads, -1, size)[used, :code] = what
            output.view(size, heads, -1)[:, used, :code] = self.writing[:, block]
        return layers
