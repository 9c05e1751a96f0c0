"""The chosen tiles of one slide."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slidefree.imaging.image import Image
from slidefree.imaging.resample import resize_array, to_dtype
from slidefree.imaging.tiling import coverage_at
from slidefree.imaging.tissue import Tissue, filled
from slidefree.intensity import SLIDE_PERCENTILES, slide_window
from slidefree.parallel import map_ahead
from slidefree.sampling import spread

WINDOW_TILES, WINDOW_PIXELS = 128, 1 << 21  # A slide's window is measured on at most so many.


@dataclass(frozen=True)
class SlideTiles:
    image: Image
    tissue: Tissue
    coords: np.ndarray  # (N, 2) level-0 (x, y).
    extent: int  # Level-0 pixels per tile side.
    size: int  # Pixels per tile side at the tiles' own pixel size.

    def read(self, x: int, y: int) -> np.ndarray:
        """One tile as it is stored, from the coarsest level that has enough pixels for it."""
        level = self.image.level_for(self.extent / self.size)
        scale = self.image.levels[level].width / self.image.width
        side, fill = round(self.extent * scale), self.tissue.background
        return self.image.read(round(y * scale), round(x * scale), side, side, level=level, fill=fill)

    def read_to_size(self, x: int, y: int) -> np.ndarray:
        """One (size, size, C) tile in the slide's dtype: its very pixels, unless the pixel size differs."""
        tile = self.read(x, y)
        return tile if len(tile) == self.size else to_dtype(resize_array(tile, self.size, self.size), tile.dtype)

    def tissue_shares(self) -> np.ndarray:
        """(N,) how much of each tile is not glass. A hole smaller than a tile, such as a lumen, counts as tissue."""
        mask = self.tissue.mask
        solid = filled(mask, (self.extent * len(mask) / self.image.height) ** 2)
        return coverage_at(solid, (self.image.height, self.image.width), self.coords, self.extent).clip(0, 1)

    def window(self, percentiles: Sequence[float] = SLIDE_PERCENTILES) -> np.ndarray:
        """The slide's (2, C) intensity window, from tissue tiles spread over it."""
        fixed = self.tissue.modality == "he" and self.image.dtype == np.uint8  # Then one tile says all.
        chosen = spread(len(self.coords), 1 if fixed else WINDOW_TILES)

        def pixels(corner: list[int]) -> np.ndarray:
            flat = self.read(*corner).reshape(-1, self.image.channels)
            return flat[:: (len(flat) * len(chosen) // WINDOW_PIXELS) | 1].copy()

        sample = np.concatenate(list(map_ahead(pixels, self.coords[chosen].tolist())))
        return slide_window(sample, self.tissue.modality, rgb=self.image.rgb, percentiles=percentiles)
