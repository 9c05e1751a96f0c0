"""8-bit integer copies of the models, for CPUs."""

import copy
import warnings

import torch
from torch import Tensor, nn

# Without VNNI instructions a CPU adds pairs of products in 16 bits, which 8-bit weights would overflow.
WEIGHT_LEVELS = 63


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
        if type(part) is nn.Conv2d and part.kernel_size == (3, 3) and part.in_channels > 3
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
    """Scales each token to its own range first, so that one outlier token costs the others no precision."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        unbiased = nn.Linear(linear.in_features, linear.out_features, bias=False, device="meta")
        unbiased.weight, self.bias = linear.weight, linear.bias
        schemes = {nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        self.product = torch.ao.quantization.quantize_dynamic(nn.Sequential(unbiased), schemes)

    def forward(self, x: Tensor) -> Tensor:
        scale = x.abs().amax(-1, keepdim=True).clamp(1e-12)
        y = self.product(x / scale).mul_(scale)
        return y if self.bias is None else y.add_(self.bias)


def with_integer_linears(module: nn.Module) -> nn.Module:
    """A copy whose linear layers multiply in 8-bit integers."""
    module = copy.deepcopy(module)
    with warnings.catch_warnings(action="ignore"):  # Deprecated, but torch's only fast integer product on AVX2.
        for name, part in list(module.named_modules()):
            if type(part) is nn.Linear:
                module.set_submodule(name, _IntegerLinear(part))
    return module
