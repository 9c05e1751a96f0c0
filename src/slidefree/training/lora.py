"""Low-rank adaptation (Hu et al., arXiv:2106.09685), which merges back into plain weights."""

import copy

import torch
from torch import Tensor, nn


class LoraLinear(nn.Module):
    """y = W x + b + B A x, with W and b frozen and B starting at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def add_lora(module: nn.Module, rank: int) -> None:
    """Freeze `module`, and give each of its linear layers a trainable update of that rank."""
    module.requires_grad_(False)
    for name, part in list(module.named_modules()):
        if isinstance(part, nn.Linear):
            module.set_submodule(name, LoraLinear(part, rank))


@torch.no_grad()
def merged(module: nn.Module) -> nn.Module:
    """A copy with every update folded into its layer."""
    module = copy.deepcopy(module)
    for name, part in list(module.named_modules()):
        if isinstance(part, LoraLinear):
            part.base.weight += part.up.weight @ part.down.weight
            module.set_submodule(name, part.base)
    return module
