"""The discriminators, and what they remember of earlier batches."""

from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from slidefree.training.distributed import gather_with_gradient

QUEUED, POOLED = 3, 50


def _conv(inputs: int, outputs: int, side: int, stride: int) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, side, stride, 1)
    nn.init.normal_(conv.weight, 0, 0.02)
    assert conv.bias is not None
    nn.init.zeros_(conv.bias)
    return conv


class Discriminator(nn.Module):
    """The PatchGAN of each network. UVCGANv2's has spectral norm, and a head that sees the batch and a queue."""

    def __init__(self, network: str, width: int) -> None:
        super().__init__()
        widths, layers = [3, *(width << level for level in range(3 if network == "stable" else 4))], []
        for level, (inputs, outputs) in enumerate(pairwise(widths)):
            conv = _conv(inputs, outputs, 4, 2 if level < 3 else 1)
            layers.append(spectral_norm(conv) if network == "uvcgan2" else conv)
            if level and network != "stable":
                layers.append(nn.InstanceNorm2d(outputs))
            layers.append(nn.LeakyReLU(0.2))
        self.body, self.width = nn.Sequential(*layers), widths[-1]
        self.norm = nn.BatchNorm2d(self.width, track_running_stats=False) if network == "uvcgan2" else None
        self.head = (
            nn.Sequential(
                nn.Conv2d(self.width, self.width, 3, 1, 1), nn.LeakyReLU(0.01), nn.Conv2d(self.width, 1, 3, 1, 1)
            )
            if self.norm
            else _conv(self.width, 1, 3 if network == "stable" else 4, 1)
        )

    def forward(self, images: Tensor, queued: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and the body's features. The queued ones matter only to the norm, and go no further."""
        features = self.body(images if self.norm else 2 * images - 1)
        mixed = self.norm(torch.cat([features, queued.to(features.dtype)]))[: len(images)] if self.norm else features
        return self.head(mixed), features


class Memory(nn.Module):
    """Samples of earlier batches. It takes those of all processes, so that one checkpoint restores every one."""

    items: Tensor
    count: Tensor

    def __init__(self, capacity: int, *shape: int) -> None:
        super().__init__()
        self.register_buffer("items", torch.zeros(capacity, *shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    @property
    def held(self) -> Tensor:
        return self.items[: int(self.count)]

    @torch.no_grad()
    def push(self, samples: Tensor) -> None:
        """First in, first out."""
        if len(self.items):
            kept = torch.cat([self.held, gather_with_gradient(samples.float())])[-len(self.items) :]
            self.items[: len(kept)] = kept
            self.count.fill_(len(kept))

    @torch.no_grad()
    def swap(self, samples: Tensor, rng: np.random.Generator) -> Tensor:
        """CycleGAN's pool: once it is full, half the samples change places with an old one."""
        if not len(self.items):
            return samples
        everyone = gather_with_gradient(samples).clone()
        for sample in everyone:
            if (count := int(self.count)) < len(self.items):
                self.items[count] = sample
                self.count += 1
            elif (slot := int(rng.integers(2 * count))) < count:
                old = self.items[slot].clone()
                self.items[slot] = sample
                sample.copy_(old)
        return everyone.split(len(samples))[dist.get_rank() if dist.is_initialized() else 0]


class Memories(nn.Module):
    """One domain's memories. They stand apart from its discriminator, whose buffers are sent to every process."""

    def __init__(self, network: str, width: int, tile_size: int) -> None:
        super().__init__()
        side = tile_size // 8 - 1
        self.real, self.fake = (Memory(QUEUED * (network == "uvcgan2"), width, side, side) for _ in range(2))
        self.pool = Memory(POOLED * (network == "cyclegan"), 3, tile_size, tile_size)
