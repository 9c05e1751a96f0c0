"""8-bit integer copies of the models, for CPUs."""

import copy
import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slidefree.inference.linears import linears_of, with_parts
from slidefree.models.stainer.winograd import Conv3x3

# Without VNNI instructions a CPU adds pairs of products in 16 bits, which 8-bit weights would overflow.
WEIGHT_LEVELS = 127 if torch.cpu._is_vnni_supported() else 63


class _IntegerConv(nn.Module):
    """A convolution whose input and weights are rounded, in the pattern that OpenVINO runs on integers."""

    def __init__(self, conv: nn.Conv2d, seen: Tensor) -> None:
        super().__init__()
        low, high = min(float(seen[0]), 0.0), max(float(seen[1]), 1e-6)
        self.step = (high - low) / 255
        self.zero = round(-low / self.step)
        self.conv = conv
        self.register_buffer("weight_step", conv.weight.detach().abs().amax((1, 2, 3)).clamp(1e-12) / WEIGHT_LEVELS)
        self.register_buffer("weight_zero", torch.zeros(conv.out_channels, dtype=torch.int32))

    @property
    def weight(self) -> Tensor:
        return self.conv.weight

    def forward(self, x: Tensor) -> Tensor:
        x = torch.fake_quantize_per_tensor_affine(x, self.step, self.zero, 0, 255)
        weight = torch.fake_quantize_per_channel_affine(
            self.conv.weight, self.get_buffer("weight_step"), self.get_buffer("weight_zero"), 0, -127, 127
        )
        return self.conv._conv_forward(x, weight, self.conv.bias)


def with_integer_convolutions(module: nn.Module, samples: Tensor, *, headroom: float = 1.1) -> nn.Module:
    """A copy whose wide 3 x 3 convolutions are quantised to the ranges that the (N, 3, H, W) `samples` reach."""
    module = copy.deepcopy(module)
    wide = {
        name: part
        for name, part in module.named_modules()
        if type(part) in (nn.Conv2d, Conv3x3) and part.kernel_size == (3, 3) and part.in_channels > 3
    }
    seen: dict[nn.Module, list[Tensor]] = {conv: [] for conv in wide.values()}
    hooks = [conv.register_forward_pre_hook(lambda m, x: seen[m].extend(x[0].aminmax())) for conv in wide.values()]
    with torch.no_grad():
        for sample in samples.split(1):
            module(sample)
    for hook, (name, conv) in zip(hooks, wide.items(), strict=True):
        hook.remove()
        module.set_submodule(name, _IntegerConv(conv, headroom * torch.stack(tuple(torch.stack(seen[conv]).aminmax()))))
    return module


class _IntegerLinear(nn.Module):
    """A trained ViT has a few features, and a few tokens, that dwarf the rest and would take all the levels.

    So each feature is centred and evened out against its weights (SmoothQuant; Xiao et al., 2023), and each token is
    scaled to its own range.
    """

    def __init__(self, linear: nn.Linear, seen: Tensor) -> None:
        super().__init__()
        self.centre, weight = seen.mean(0), linear.weight.detach()
        spread = (seen.std(0) + 0.1 * seen.std(0).mean()).clamp(1e-6)
        self.evening = (weight.square().mean(0).sqrt().clamp(1e-6) / spread).sqrt()
        self.bias = linear(self.centre).detach()
        unbiased = nn.Linear(linear.in_features, linear.out_features, bias=False, device="meta")
        unbiased.weight = nn.Parameter(weight / self.evening)
        schemes = {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        self.product = torch.ao.quantization.quantize_dynamic(nn.Sequential(unbiased), schemes, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.addcmul(-self.centre * self.evening, x, self.evening)
        scale = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp(1e-12)
        y = self.product(x.div_(scale))
        return torch.addcmul(self.bias, y, scale, out=y)


def textures(side: int) -> Tensor:
    """Two fixed (3, side, side) pictures, one pale and one dark. With them, features depend on no other slide."""
    generator = torch.Generator().manual_seed(0)
    octaves = (torch.randn(2, 3, cells, cells, generator=generator) for cells in (4, 16, 48))
    noise = torch.stack([F.interpolate(octave, side, mode="bicubic") for octave in octaves]).sum(0)
    return torch.sigmoid(0.7 * noise.mean(1, keepdim=True) + 0.15 * noise + torch.tensor([1, -1])[:, None, None, None])


@torch.no_grad()
def with_integer_linears(module: nn.Module, samples: Tensor) -> nn.Module:
    """A copy whose linear layers multiply in 8-bit integers. `samples` show which features are large."""
    made: dict[str, nn.Module] = {}

    def convert(name: str, linear: nn.Linear, inputs: tuple[Tensor, ...]) -> None:
        hooks[name].remove()
        made[name] = _IntegerLinear(linear, inputs[0].flatten(0, -2))

    module = with_parts(module, {})
    hooks = {name: part.register_forward_pre_hook(partial(convert, name)) for name, part in linears_of(module).items()}
    with warnings.catch_warnings(action="ignore"):  # Deprecated, but torch's only fast integer product on AVX2.
        module(pixel_values=samples)
    for name, integer in made.items():
        module.set_submodule(name, integer)
    return module
