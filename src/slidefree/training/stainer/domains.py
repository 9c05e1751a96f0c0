"""Both domains at the model's pixel size, preprocessed as `stain` will preprocess."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.cache import cached
from slidefree.data.stain_tiles import Stack, StainTiles
from slidefree.imaging import Image, open_image
from slidefree.imaging.resample import shrunk
from slidefree.inference.stain_context import runs_backwards, with_context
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

    @classmethod
    def of(cls, views: Sequence[Image]) -> "Domain":
        """With each slice as one tile."""
        return cls([Stack(v, [(z, 0, 0, v.height, v.width) for z in range(v.depth)]) for v in views], views)

    def place(self, size: int, draws: np.ndarray) -> tuple[Image, int, int, int]:
        """A crop's view, slice, top and left, from three uniform draws. It may reach into the neighbouring tiles."""
        view, z, y, x, height, width = self.tiles[int(draws[0] * len(self.tiles))]
        top, left = (
            min(max(int(start + draw * (length - size + 1)), 0), side - size)
            for start, length, side, draw in ((y, height, view.height, draws[1]), (x, width, view.width, draws[2]))
        )
        return view, z, top, left

    def crop(self, size: int, draws: np.ndarray) -> np.ndarray:
        """(size, size, C)."""
        view, z, top, left = self.place(size, draws)
        return view.read(top, left, size, size, z=z).astype(np.float32)

    def sample(self, size: int, count: int) -> np.ndarray:
        """(count, size, size, C): the same crops at every call."""
        return np.stack([self.crop(size, draws) for draws in np.random.default_rng(0).random((count, 3))])


def _scaled(image: Image, mpp: float) -> Image:
    window = np.array([[0], [255]]) if image.dtype == np.uint8 else full_scale_window(image.plane())
    return shrunk(image.map(lambda pixels: apply_window(pixels, window)), mpp / image.require_mpp())


def he_domain(tiles: StainTiles, mpp: float) -> Domain:
    return Domain(tiles.he, [_scaled(stack.image, mpp) for stack in tiles.he])


def stored_volumes(
    kind: str, key: object, volumes: Iterable[tuple[tuple[int, ...], Iterable[np.ndarray]]]
) -> list[np.ndarray]:
    """Volumes, each given as its shape and its parts in order, mapped from the cache. They are read only to fill it."""

    def fill(folder: Path) -> None:
        """All in one file, as a dataset of 2D images has more of them than a process may keep open."""
        shapes = []
        with (folder / "values").open("wb") as file:
            for shape, parts in volumes:
                file.writelines(part.astype("<f2").tobytes() for part in parts)
                shapes.append(shape)
        np.save(folder / "shapes.npy", shapes)

    folder = cached(kind, key, fill, keep=6)
    shapes, values = np.load(folder / "shapes.npy"), np.asarray(np.memmap(folder / "values", "<f2", "r"))
    return list(map(np.reshape, np.split(values, shapes.prod(1).cumsum()[:-1]), shapes))


def phase_views(
    tiles: StainTiles, processor: BitStainerImageProcessor, mpp: float, channels: str | None
) -> list[Image]:
    """Raw volumes are preprocessed once."""
    if tiles.preprocessed or not tiles.phase:
        return [_scaled(stack.image, mpp) for stack in tiles.phase]
    views = (stainer_view(stack.image.select_channels(channels), processor, mpp)[0] for stack in tiles.phase)
    parts = (((view.depth, view.height, view.width), view.bands(2048)) for view in views)
    volumes = stored_volumes("phase", (tiles.rows.key, processor.flattening, mpp, channels), parts)
    return [
        replace(open_image(volume, axes="ZYX", mpp=mpp), z_step=stack.image.z_step, source=stack.image.source)
        for volume, stack in zip(volumes, tiles.phase, strict=True)
    ]


def phase_domain(tiles: StainTiles, processor: BitStainerImageProcessor, mpp: float, channels: str | None) -> Domain:
    views = phase_views(tiles, processor, mpp, channels)
    return Domain(tiles.phase, [with_context(v, processor, backwards=runs_backwards(v, processor)) for v in views])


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
