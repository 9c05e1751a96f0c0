"""Which tiles, and which random draws, make each batch. A batch depends on its number alone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slidefree.data.paired_tiles import SIDES, PairedTiles
from slidefree.inference.pairs import scaled_tiles
from slidefree.models import SimplerImageProcessor
from slidefree.training.simpler.recipes import SimplerRecipe


@dataclass(frozen=True)
class PairBatches:
    tiles: PairedTiles
    processor: SimplerImageProcessor
    recipe: SimplerRecipe
    stage: int

    @property
    def pool(self) -> np.ndarray:
        """The rows to draw from. Unpaired ones can join until the losses compare partners."""
        return np.arange(len(self.tiles.rows)) if self.stage <= 2 else self.tiles.paired

    def _order(self, rng: np.random.Generator) -> np.ndarray:
        """An epoch's rows. With groups, each run of so many comes from one slide, or two where a slide runs out."""
        order, group = rng.permutation(self.pool), self.recipe.group_size
        if self.stage < 3 or not group:
            return order
        order = order[: len(order) // group * group]
        slides = rng.permutation(self.tiles.slides.max() + 1)[self.tiles.slides[order]]
        return rng.permutation(order[np.argsort(slides, kind="stable")].reshape(-1, group)).ravel()

    def __call__(self, index: int, rank: int, processes: int) -> tuple[Tensor, ...]:
        """H&E tiles, slide-free tiles, draws and slides' numbers. All is drawn for the whole batch, then shared out."""
        recipe, pool = self.recipe, self.pool
        size = recipe.batch_size * processes
        epoch, position = divmod(index, len(pool) // size)
        chosen = self._order(np.random.default_rng([recipe.seed, self.stage, 0, epoch]))[position * size :][:size]
        rng, mine = np.random.default_rng([recipe.seed, self.stage, 1, index]), slice(rank, None, processes)
        draws = torch.from_numpy(rng.random((size, *recipe.draws_shape), np.float32)[mine])
        # One shift for the whole batch, so that its tiles do not come to overlap and be each other's negatives.
        down, right = (rng.integers(self.tiles.tile_size, size=2) * recipe.shift_tiles).tolist()
        rows, sides = [self.tiles.read(i, (down, right)) for i in chosen[mine].tolist()], []
        for side in SIDES:
            if side == "he" and recipe.sim_only:
                side, own = "sim", [{"sim": None}] * len(rows)
            else:
                own = rows
            spares = rng.choice(self.tiles.having[side], size)[mine].tolist()  # For the side that a row lacks.
            filled = [
                self.tiles.read(spare) if row[side] is None else row for row, spare in zip(own, spares, strict=True)
            ]
            sides.append(scaled_tiles(filled, side, self.processor))
        return sides[0], sides[1], draws, torch.from_numpy(self.tiles.slides[chosen[mine]])
