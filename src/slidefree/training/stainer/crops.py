"""Random crops for each step. A batch depends on its number alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from slidefree.models import BitStainerImageProcessor
from slidefree.training.stainer.domains import Domain
from slidefree.training.stainer.pairs import TARGET_CHANNELS
from slidefree.training.stainer.recipes import StainerRecipe

STRETCHED_NOISE = 0.43, 0.185  # The mean and deviation of a volume of noise alone, once its window is applied.
GAIN_SPREAD = 0.15  # Of the log of a pair's contrast.


def _turned(crop: np.ndarray, way: int) -> np.ndarray:
    turns, mirrored = divmod(way, 2)
    return np.rot90(crop[:, :: -1 if mirrored else 1], turns)


def _as_batch(crops: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(crops, dtype=np.float32)).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Crops:
    phase: Domain
    he: Domain
    processor: BitStainerImageProcessor
    size: int
    recipe: StainerRecipe
    pairs: Sequence[Domain]  # If there are two, the second is from fluorescence.
    glass: np.ndarray  # Its colour.

    def __call__(self, stage: int, index: int, count: int, rank: int, processes: int) -> dict[str, Tensor]:
        """One process's `count` phase crops as `a`, with their `context`, and H&E crops as `b`."""
        rng = np.random.default_rng([self.recipe.seed, stage, index])
        sides = []
        for domain, own in zip((self.phase, self.he), rng.random((2, count * processes, 4)), strict=True):
            ways = 8 if self.recipe.all_flips else 1 + (domain is self.he)
            crops = [_turned(domain.crop(self.size, draw), int(draw[3] * ways)) for draw in own[rank::processes]]
            sides.append(_as_batch(crops))
        context = {"context": sides[0][:, 1:]} if self.processor.context_offsets else {}
        return {"a": self.processor.stack(sides[0][:, 0]), "b": sides[1]} | context

    def paired(self, stage: int, index: int, count: int, rank: int, processes: int, *, guided: bool = True) -> Tensor:
        """(count, C, S, S) inputs with their targets. Without pairs, all are blanks."""
        numbers = range(count * processes)[rank::processes]
        return _as_batch(
            [self._pair(np.random.default_rng([self.recipe.seed, stage, index, n]), guided) for n in numbers]
        )

    def _pair(self, rng: np.random.Generator, guided: bool) -> np.ndarray:
        recipe, inputs = self.recipe, slice(-TARGET_CHANNELS)
        if rng.random() < recipe.blank_share or not self.pairs:
            crop = self._blank(rng)
        else:
            domain = self.pairs[-1 if rng.random() < guided * recipe.guidance_share else 0]
            crop = _turned(domain.crop(self.size, rng.random(3)), int(rng.integers(8)))
            if not recipe.distill:  # A window fits each volume a little differently.
                level = crop[..., 0].mean()
                crop[..., inputs] = level + (crop[..., inputs] - level) * np.exp(rng.normal(0, GAIN_SPREAD))
        if rng.random() < recipe.flat_share:  # As a single 2D image arrives.
            crop[..., inputs] = crop[..., :1]
        return crop

    def _blank(self, rng: np.random.Generator) -> np.ndarray:
        """Noise that is to become glass. Where no background is removed, only strong noise is sure to be no tissue."""
        shape, depth = (self.size, self.size), int(rng.integers(2, 24))
        sigma, z, z_step = max(0, rng.uniform(-0.7, 0.7)), int(rng.integers(depth)), float(rng.choice([0.5, 1, 1, 2]))
        plane = cache(lambda _: ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma))
        noise = np.dstack([plane(z), *self.processor.neighbours(plane, z, depth, z_step)])
        faint = self.processor.background != "none" and rng.random() < 0.3
        level, deviation = STRETCHED_NOISE
        deviation *= rng.uniform(0, 0.3) if faint else rng.uniform(0.7, 1.2)
        values = (level + rng.normal(0, 0.05) + noise * (deviation / plane(z).std())).clip(0, 1)
        return np.dstack([values, np.broadcast_to([*self.glass, 1, 1], (*shape, TARGET_CHANNELS))])
