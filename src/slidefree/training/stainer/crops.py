"""Random crops of both domains, preprocessed as `stain` will preprocess. A batch depends on its number alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidefree.cache import cached
from slidefree.data.stain_tiles import Stack, StainTiles
from slidefree.imaging import Image, open_image
from slidefree.imaging.resample import shrunk
from slidefree.inference.stain_input import stainer_view
from slidefree.intensity import apply_window, full_scale_window
from slidefree.models import BitStainerImageProcessor
from slidefree.sampling import spread


class Domain:
    """Images in [0, 1] at the model's pixel size, and where their stored tiles lie."""

    def __init__(self, stacks: Sequence[Stack], views: Sequence[Image]) -> None:
        self.stacks, self.views = stacks, views
        self.tiles: list[tuple[Any, ...]] = [
            (view, z, *(int(value * view.width / stack.image.width) for value in box))
            for stack, view in zip(stacks, views, strict=True)
            for z, *box in stack.boxes
        ]

    def crop(self, size: int, draws: np.ndarray) -> np.ndarray:
        """(size, size, C), from three uniform draws."""
        view, z, y, x, height, width = self.tiles[int(draws[0] * len(self.tiles))]
        # A large crop may reach into the neighbouring tiles.
        top, left = (
            int(np.clip(start + draw * (length - size + 1), 0, side - size))
            for start, length, side, draw in ((y, height, view.height, draws[1]), (x, width, view.width, draws[2]))
        )
        return view.read(top, left, size, size, z=z).astype(np.float32)

    def sample(self, size: int, count: int) -> np.ndarray:
        """(count, size, size, C): the same crops at every call."""
        return np.stack([self.crop(size, draws) for draws in np.random.default_rng(0).random((count, 3))])


def _scaled(image: Image, mpp: float) -> Image:
    window = np.array([[0], [255]]) if image.dtype == np.uint8 else full_scale_window(image.plane())
    return shrunk(image.map(lambda pixels: apply_window(pixels, window)), mpp / image.require_mpp())


def he_domain(tiles: StainTiles, mpp: float) -> Domain:
    return Domain(tiles.he, [_scaled(stack.image, mpp) for stack in tiles.he])


def phase_domain(tiles: StainTiles, processor: BitStainerImageProcessor, mpp: float, channels: str | None) -> Domain:
    """Raw volumes are preprocessed once, into the cache."""
    if tiles.preprocessed or not tiles.phase:
        return Domain(tiles.phase, [_scaled(stack.image, mpp) for stack in tiles.phase])

    def fill(folder: Path) -> None:
        """All in one file, as a dataset of 2D images has more of them than a process may keep open."""
        shapes = []
        with (folder / "values").open("wb") as file:
            for stack in tiles.phase:
                view = stainer_view(stack.image.select_channels(channels), processor, mpp)[0]
                file.writelines(band.astype("<f2").tobytes() for band in view.bands(2048))
                shapes.append((view.depth, view.height, view.width))
        np.save(folder / "shapes.npy", shapes)

    folder = cached("phase", (tiles.rows.key, processor.to_dict(), mpp, channels), fill, keep=6)
    shapes = np.load(folder / "shapes.npy")
    volumes = map(np.reshape, np.split(np.memmap(folder / "values", "<f2", "r"), shapes.prod(1).cumsum()[:-1]), shapes)
    views = [
        replace(open_image(volume, axes="ZYX", mpp=mpp), z_step=stack.image.z_step, source=stack.image.source)
        for volume, stack in zip(volumes, tiles.phase, strict=True)
    ]
    return Domain(tiles.phase, views)


def _resting_level(crops: np.ndarray) -> float:
    """What a place with nothing in it shows: the middle value of the flattest tenth of (N, S, S, 1) crops' blocks."""
    side = crops.shape[1] // 8
    blocks = crops[:, : 8 * side, : 8 * side].reshape(len(crops), side, 8, side, 8)
    spread = blocks.std((2, 4))
    return float(np.median(blocks.mean((2, 4))[spread <= np.percentile(spread, 10)]))


def has_dark_background(tiles: StainTiles, channels: str | None) -> bool:
    """As fluorescence has. There the level of a region says what it is, and flattening would lose that."""
    votes = []
    for stack in (tiles.phase[i] for i in spread(len(tiles.phase), 9)):  # Each by itself, as their gains differ.
        image = stack.image.select_channels(channels)
        crops = Domain([stack], [image]).sample(min(64, image.height, image.width), 128)[..., :1]
        crops = crops[np.isfinite(crops).all((1, 2, 3))]
        low, high = np.percentile(crops, (1, 99)) if len(crops) else (0, 0)
        votes.append(low < high / 2 and _resting_level(crops) < low + 0.15 * (high - low))
    return bool(np.mean(votes) > 0.5)


@dataclass(frozen=True)
class Crops:
    phase: Domain
    he: Domain
    processor: BitStainerImageProcessor
    size: int
    all_flips: bool
    seed: int

    def __call__(self, stage: int, index: int, count: int, rank: int, processes: int) -> dict[str, Tensor]:
        """One process's `count` phase crops as `a`, and H&E crops as `b`, both (count, 3, S, S)."""
        draws = np.random.default_rng([self.seed, stage, index]).random((2, count * processes, 4))[:, rank::processes]
        sides = []
        for domain, own in zip((self.phase, self.he), draws, strict=True):
            crops = []
            for draw in own:
                turns, mirrored = divmod(int(draw[3] * (8 if self.all_flips else 1 + (domain is self.he))), 2)
                crops.append(np.rot90(domain.crop(self.size, draw)[:, :: -1 if mirrored else 1], turns))
            sides.append(torch.from_numpy(np.stack(crops)))
        return {"a": self.processor.stack(sides[0][..., 0]), "b": sides[1].permute(0, 3, 1, 2)}
