"""The layers of the generator of Song et al. (arXiv:2605.22000), which follows UVCGANv2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_bit_stainer import BitStainerConfig
from .winograd import Conv3x3


def activate(x: Tensor) -> Tensor:
    return F.leaky_relu(x, 0.01, inplace=True)


class EncoderLevel(nn.Module):
    def __init__(self, outer: int, inner: int) -> None:
        super().__init__()
        self.conv1 = Conv3x3(outer, inner)
        self.conv2 = Conv3x3(inner, inner)
        self.down = nn.Conv2d(inner, inner, 2, stride=2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The halved map, and the skip connection."""
        skip = activate(self.conv2(activate(self.conv1(x))))
        return self.down(skip), skip


class TransformerBlock(nn.Module):
    """Pre-norm, with one learned gate for both branches (ReZero)."""

    def __init__(self, size: int, intermediate: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.gate = nn.Parameter(torch.zeros(1))
        self.norm1, self.norm2 = nn.LayerNorm(size), nn.LayerNorm(size)
        self.qkv, self.projection = nn.Linear(size, 3 * size), nn.Linear(size, size)
        self.fc1, self.fc2 = nn.Linear(size, intermediate), nn.Linear(intermediate, size)

    def forward(self, tokens: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(tokens)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        tokens = tokens + self.gate * self.projection(attended)
        return tokens + self.gate * self.fc2(F.gelu(self.fc1(self.norm2(tokens))))


class Bottleneck(nn.Module):
    """A transformer over the pixels of the smallest map and one style token."""

    def __init__(self, config: BitStainerConfig) -> None:
        super().__init__()
        assert config.hidden_size and config.intermediate_size and config.position_size
        size, channels = config.hidden_size, config.widths[-1]
        self.position = nn.Linear(2, config.position_size)
        self.embed = nn.Linear(config.position_size + channels, size)
        self.style_token = nn.Parameter(torch.zeros(1, 1, size))
        self.blocks = nn.ModuleList(
            TransformerBlock(size, config.intermediate_size, config.num_attention_heads)
            for _ in range(config.num_hidden_layers)
        )
        self.output = nn.Linear(size, channels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The transformed (N, C, h, w) map, and the (N, D) style vector."""
        batch, _, height, width = x.shape
        u, v = (torch.linspace(-1, 1, size, device=x.device) for size in (height, width))
        grid = torch.stack(torch.meshgrid(u, v, indexing="ij"), -1).flatten(0, 1)
        position = self.position(grid.to(self.position.weight.dtype)).sin()
        # The position's half of the embedding is the same for every sample, and a constant in an exported graph.
        for_position, for_pixels = self.embed.weight.split([position.shape[1], x.shape[1]], 1)
        tokens = F.linear(x.flatten(2).transpose(1, 2), for_pixels) + F.linear(position, for_position, self.embed.bias)
        tokens = torch.cat([tokens, self.style_token.expand(batch, -1, -1)], 1)
        for block in self.blocks:
            tokens = block(tokens)
        return self.output(tokens[:, :-1]).transpose(1, 2).unflatten(2, (height, width)), tokens[:, -1]


class UpsampleConv(nn.Conv2d):
    """Nearest-neighbour doubling and a 3 x 3 convolution, in 4/9 of the arithmetic.

    Neighbouring taps read the same source pixel. Summing them, (w0, w1, w2) to (w2, w1 + w2, w0 + w1, w0) along
    each axis, gives the kernel of an equal transposed convolution on the small map.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        kernel = self.weight.transpose(0, 1)
        for axis in (2, 3):
            w0, w1, w2 = kernel.unbind(axis)
            kernel = torch.stack([w2, w1 + w2, w0 + w1, w0], axis)
        return F.conv_transpose2d(input, kernel, self.bias, stride=2, padding=1)


class ModulatedConv(nn.Module):
    """A 3 x 3 convolution whose input channels are scaled by the style, and whose output is renormalised.

    k = 1 + gate * affine(style);  y_o = (conv(k * x)_o + bias_o) / sqrt(sum_i k_i^2 |W_oi|^2 + 1e-6)
    """

    def __init__(self, inputs: int, outputs: int, style_size: int) -> None:
        super().__init__()
        self.conv = Conv3x3(inputs, outputs)
        self.affine = nn.Linear(style_size, inputs)
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        k = 1 + self.gate * self.affine(style)
        # In float32: the squares underflow in half precision.
        energy = (k.float().square()[:, None] * self.conv.weight.float().square().sum((2, 3))).sum(-1)
        y = self.conv(x * k.to(x.dtype)[..., None, None])
        return activate(y * (energy + 1e-6).rsqrt().to(y.dtype)[..., None, None])


class DecoderLevel(nn.Module):
    def __init__(self, outer: int, inner: int, style_size: int) -> None:
        super().__init__()
        self.up = UpsampleConv(inner)
        self.conv1 = ModulatedConv(2 * inner, inner, style_size)
        self.conv2 = ModulatedConv(inner, outer, style_size)

    def forward(self, x: Tensor, skip: Tensor, style: Tensor) -> Tensor:
        return self.conv2(self.conv1(torch.cat([self.up(x), skip], 1), style), style)
