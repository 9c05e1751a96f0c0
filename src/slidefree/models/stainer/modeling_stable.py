"""STABLE's encoder and decoder, as a stainer."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .configuration_baselines import StableConfig
from .modeling_bit_stainer import BitStainerOutput, padded

GROUPS = 4


class UnitConv(nn.Conv2d):
    """Each of its filters has length one."""

    def forward(self, input: Tensor) -> Tensor:
        return F.conv2d(input, F.normalize(self.weight.flatten(1)).view_as(self.weight), padding=1)


class DySample(nn.Module):
    """Doubles a map by sampling it at learned offsets (Liu et al., 2023). With none, it is bilinear."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(channels, GROUPS * 2 * 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        offsets = 0.25 * F.pixel_shuffle(self.offsets(x), 2).reshape(-1, 2, 2 * height, 2 * width).float()
        across, down = ((torch.arange(2 * side, device=x.device) + 0.5) / 2 for side in (width, height))
        grid = torch.stack([(across + offsets[:, 0]) / width, (down[:, None] + offsets[:, 1]) / height], -1)
        groups = x.reshape(batch * GROUPS, -1, height, width).float()
        sampled = F.grid_sample(groups, 2 * grid - 1, padding_mode="border", align_corners=False)
        return sampled.reshape(batch, channels, 2 * height, 2 * width)


def _double(inputs: int, outputs: int) -> nn.Sequential:
    convs = UnitConv(inputs, outputs, 3, bias=False), UnitConv(outputs, outputs, 3, bias=False)
    return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.BatchNorm2d(outputs), nn.ReLU())))


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(_double(a, b) for a, b in pairwise([inputs, *widths]))
        self.enlarge = nn.ModuleList(DySample(width) for width in widths[:0:-1])
        self.up = nn.ModuleList(_double(a + b, b) for a, b in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            skips.append(x := level(F.max_pool2d(x, 2) if skips else x))
        for enlarge, level, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([enlarge(x), skip], 1))
        return self.head(x)


class StableStainerModel(PreTrainedModel):
    """`hidden_states` holds the features between the two U-Nets."""

    config: StableConfig
    main_input_name = "pixel_values"

    def __init__(self, config: StableConfig) -> None:
        super().__init__(config)
        self.encoder = UNet(3, config.feature_size, config.widths)
        self.decoder = UNet(config.feature_size, 3, config.widths)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, DySample):
            init.normal_(module.offsets.weight, std=0.001)

    def forward(self, pixel_values: Tensor) -> BitStainerOutput:
        features = self.encoder(padded(pixel_values, 2 ** (len(self.config.widths) - 1)))
        images = self.decoder(features).float()[..., : pixel_values.shape[2], : pixel_values.shape[3]]
        return BitStainerOutput(images=images if self.training else images.clamp(0, 1), hidden_states=(features,))


StableStainerModel.register_for_auto_class("AutoModel")
