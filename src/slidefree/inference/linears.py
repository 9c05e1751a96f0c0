"""Copies of a model whose linear maps compute in another way."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

ON_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def linears_of(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: part for name, part in module.named_modules() if type(part) is nn.Linear}


def with_parts(module: nn.Module, parts: Mapping[str, nn.Module]) -> nn.Module:
    """A copy that has these parts in place of its own, and shares its other weights."""
    module = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    for name, part in parts.items():
        module.set_submodule(name, part)
    return module


class _OneDnnLinear(nn.Module):
    """In fp32 torch calls MKL, which leaves an AMD's AVX-512 unused. In bf16 it converts the weights at every call."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = linear.weight.detach().to(dtype)
        self.bias = None if linear.bias is None else linear.bias.detach().to(dtype)
        if dtype != linear.weight.dtype:  # It is a copy anyway, so it may as well be in the kernel's own order.
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 1024)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x.to(self.weight.dtype), self.weight, self.bias, "none", [], "")
        return y


def with_exact_patches(module: nn.Module, device: torch.device) -> nn.Module:
    """The pixels' first convolution stays in fp32. Rounded, a faint tile loses its texture."""
    module = with_parts(module, {})
    for part in module.modules():
        if isinstance(part, nn.Conv2d) and part.in_channels == 3:
            vars(part)["forward"] = torch.autocast(device.type, enabled=False)(part.forward)
    return module


def with_onednn_linears(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    return with_parts(module, {name: _OneDnnLinear(linear, dtype) for name, linear in linears_of(module).items()})
