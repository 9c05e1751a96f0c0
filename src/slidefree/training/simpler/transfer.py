"""What a slide-free tile learns from its partner: all that the starting encoder sees in the H&E."""

import math
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Dinov2Model

from slidefree.data.paired_tiles import PairedTiles
from slidefree.inference.pairs import scaled_tiles
from slidefree.models import SimplerImageProcessor
from slidefree.models.simpler.augmentation_simpler import GEOMETRY, GLOBAL_VIEWS, resample
from slidefree.sampling import spread
from slidefree.training.simpler.losses import drift_loss

TILES_PER_SLIDE, BATCH = 32, 8  # That a slide's look is measured on.
LEAST_TILES = 4  # The mean of fewer is their tissue and not a look, so such slides count as one.


class Transfer:
    """The start reads each H&E tile whole, unchanged and at its own size, which may be finer than the student's.

    The student's view is turned and flipped, so it learns what does not depend on direction. The slide's own look,
    such as its stain, is taken out of the targets, as the other modality cannot show it.
    """

    def __init__(self, start: Dinov2Model, processor: SimplerImageProcessor, tiles: PairedTiles) -> None:
        self.start, self.processor, self.tiles = start, processor, tiles

    @torch.no_grad()
    def _patches(self, he: Tensor) -> Tensor:
        pixel_values = self.processor.standardize(self.processor.resize_tiles(he).to(self.start.device))
        tokens: Tensor = self.start(pixel_values).last_hidden_state[:, 1:].float()
        return F.layer_norm(tokens, tokens.shape[-1:])

    @cached_property
    def _statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each slide's mean token, what each place in a tile adds, and the variance left in tiles and in patches."""
        tiles, found = self.tiles, {}
        slides = tiles.slides[tiles.paired]
        counts = np.bincount(slides)
        groups = np.where(counts < LEAST_TILES, len(counts), np.arange(len(counts)))
        for group in np.unique(groups[slides]).tolist():
            own = tiles.paired[groups[slides] == group]
            rows = [tiles.read(i) for i in own[spread(len(own), TILES_PER_SLIDE)].tolist()]
            tokens = torch.cat([self._patches(he) for he in scaled_tiles(rows, "he", self.processor).split(BATCH)])
            variances = (each.var(0, correction=0).mean() for each in (tokens.mean(1), tokens))
            found[group] = tokens.mean(0), torch.stack(list(variances))
        means, left = map(torch.stack, zip(*found.values(), strict=True))
        looks = means.new_zeros(len(counts) + 1, 1, means.shape[-1])
        looks[list(found)] = means.mean(1, keepdim=True)
        return looks[groups.tolist()], means.mean(0) - means.mean((0, 1)), left.mean(0).clamp(min=1e-6)

    def targets(self, he: Tensor, slides: Tensor, draws: Tensor, area: tuple[float, float], side: int) -> Tensor:
        """(views, B, 1 + side², D) for the global views that these draws give. The class token gets the mean."""
        looks, places, _ = self._statistics
        patches = self._patches(he) - looks[slides] - places
        grid = patches.mT.unflatten(2, (math.isqrt(len(places)), -1))
        with torch.autocast(grid.device.type, enabled=False):
            views = [resample(grid, side, area, draws[:, view, 0, GEOMETRY]) for view in range(GLOBAL_VIEWS)]
        patches = torch.stack(views).flatten(3).mT
        return torch.cat([patches.mean(2, keepdim=True), patches], 2)

    def loss(self, guesses: Tensor, targets: Tensor) -> Tensor:
        return drift_loss(guesses, targets, self._statistics[2])
