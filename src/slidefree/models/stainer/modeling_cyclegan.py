"""CycleGAN's generator, as a stainer."""

from itertools import pairwise

from torch import Tensor, nn
from transformers import PreTrainedModel

from .configuration_baselines import CycleGanConfig
from .modeling_bit_stainer import BitStainerOutput, padded


def _normed(conv: nn.Conv2d | nn.ConvTranspose2d) -> list[nn.Module]:
    # One group for each channel is instance normalisation, with a faster kernel.
    return [conv, nn.GroupNorm(conv.out_channels, conv.out_channels, affine=False), nn.ReLU()]


def _mirrored(inputs: int, outputs: int, side: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, side, padding=side // 2, padding_mode="reflect")


class CycleGanStainerModel(PreTrainedModel):
    config: CycleGanConfig
    main_input_name = "pixel_values"

    def __init__(self, config: CycleGanConfig) -> None:
        super().__init__(config)
        first, last, steps = config.widths[0], config.widths[-1], list(pairwise(config.widths))
        down = [layer for a, b in steps for layer in _normed(nn.Conv2d(a, b, 3, 2, 1))]
        up = [layer for a, b in reversed(steps) for layer in _normed(nn.ConvTranspose2d(b, a, 3, 2, 1, 1))]
        self.down = nn.Sequential(*_normed(_mirrored(3, first, 7)), *down)
        self.blocks = nn.ModuleList(
            nn.Sequential(*_normed(_mirrored(last, last, 3)), *_normed(_mirrored(last, last, 3))[:2])
            for _ in range(config.num_hidden_layers)
        )
        self.up = nn.Sequential(*up, _mirrored(first, 3, 7))
        self.post_init()

    def forward(self, pixel_values: Tensor) -> BitStainerOutput:
        x = self.down(2 * padded(pixel_values, 2 ** len(self.config.widths)) - 1)
        for block in self.blocks:
            x = x + block(x)
        images = (self.up(x).float().tanh() + 1) / 2
        return BitStainerOutput(images=images[..., : pixel_values.shape[2], : pixel_values.shape[3]])


CycleGanStainerModel.register_for_auto_class("AutoModel")
