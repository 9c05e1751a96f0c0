"""`slidefree evaluate realism`."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.errors import InputError, check_positive
from slidefree.imaging import Image, ImageSource, open_image
from slidefree.imaging.readers import images_in, is_zarr
from slidefree.imaging.resample import resized, to_dtype
from slidefree.inference.image_features import INCEPTION, Extractor, distance_names, load_extractor
from slidefree.intensity import apply_window, full_scale_window
from slidefree.metrics.realism import frechet_distance, kernel_distance
from slidefree.parallel import map_ahead
from slidefree.progress import progress

BATCH, LEAST_IMAGES, GLASS = 16, 4, 220


def _released(path: Path, reopen: Callable[[Path], Image]) -> Image:
    """An image that holds neither its pixels nor its file, as a folder may have thousands."""
    image = reopen(path)

    def read(level: int, z: int, rows: slice, columns: slice) -> np.ndarray:
        return reopen(path).levels[level].read(z, rows, columns)

    return replace(image, levels=tuple(replace(own, read=partial(read, i)) for i, own in enumerate(image.levels)))


def _images(source: ImageSource, own_mpp: float | None, mpp: float | None) -> list[Image]:
    folder = isinstance(source, str | os.PathLike) and Path(source).is_dir() and not is_zarr(Path(source))
    images, files, reopen = [], images_in(Path(str(source))) if folder else [], lru_cache(8)(open_image)
    for each in [_released(file, reopen) for file in files] or (source,):
        images.append(image := open_image(open_image(each, mpp=own_mpp), mpp=mpp, override=False))
        if image.channels != 3:
            raise InputError(f"{image.source}: has {image.channels} channel(s). Realism compares colour images of H&E.")
    return images


def _at_one_scale(sides: Sequence[list[Image]]) -> list[list[Image]]:
    """At the coarsest pixel size, so that no side is blurred by enlarging. With none known they stay as they are."""
    known = [image.mpp for side in sides for image in side if image.mpp]

    def scaled(image: Image) -> Image:
        factor = image.require_mpp() / max(known) if known else 1
        return (
            image
            if factor > 0.98
            else resized(image, round(image.height * factor), round(image.width * factor), fill=255)
        )

    return [list(map(scaled, side)) for side in sides]


def _tiles(images: list[Image], shape: tuple[int, int], limit: int) -> Iterator[np.ndarray]:
    """In order if all are taken, and else a seeded draw. Bare glass is left out where an image is cut up."""
    height, width = shape
    places = [
        (image, *place)
        for image in images
        for place in product(
            range(image.depth), range(0, image.height - height + 1, height), range(0, image.width - width + 1, width)
        )
    ]
    order = np.random.default_rng(0).permutation(len(places)) if len(places) > limit else range(len(places))

    def read(index: int) -> np.ndarray | None:
        image, z, y, x = places[index]
        tile = image.read(y, x, height, width, z=z, fill=255)
        tile = to_dtype(tile, np.dtype(np.uint8))
        return None if (image.height, image.width) != shape and (tile.min(-1) < GLASS).mean() < 0.1 else tile

    return islice((tile for tile in map_ahead(read, order) if tile is not None), limit)


def _as_8_bit(image: Image) -> Image:
    if image.dtype == np.uint8:
        return image
    sample = [image.read(y, x, h, w, z=z).reshape(-1, 3) for z, y, x, h, w in image.sample_boxes(256, 32)]
    window = full_scale_window(np.concatenate(sample))
    return image.map(lambda pixels: 255 * apply_window(pixels, window), fill=window[1])


def tile_features(images: list[Image], shape: tuple[int, int], limit: int, extract: Extractor) -> np.ndarray:
    tiles, parts = _tiles(images, shape, limit), []
    total = sum(image.depth * (image.height // shape[0]) * (image.width // shape[1]) for image in images)
    with progress("Features", min(total, limit), "tile") as advance:
        while batch := list(islice(tiles, BATCH)):
            parts.append(extract(np.stack(batch)))
            advance(len(batch))
    if (count := sum(map(len, parts))) < LEAST_IMAGES:
        raise InputError(
            f"{images[0].source}: its side has {count} tiles of tissue at {shape[0]} × {shape[1]} pixels, and needs "
            f"{LEAST_IMAGES} or, better, hundreds. Give more images, or a smaller --tile-size."
        )
    return np.concatenate(parts)


def evaluate_realism(
    fake: ImageSource,
    real: ImageSource,
    *,
    features: str = INCEPTION,
    weights: str | os.PathLike[str] | None = None,
    tile_size: int = 512,
    max_tiles: int = 10_000,
    mpp: float | None = None,
    z_step: float | None = None,
    fake_mpp: float | None = None,
    real_mpp: float | None = None,
) -> dict[str, Any]:
    """How far stained images are from real H&E, as distributions. It does not show that their content is true.

    Args:
        fake: A folder of images, an image or a volume, as is `real`. Larger ones are cut into tiles.
        features: "inception", "dinov2", or any encoder's folder or Hub name.
        weights: A copy of torch-fidelity's Inception file, which is otherwise downloaded.
        mpp: Fills in where a file has no pixel size. Each side's own option overrides its files.

    Returns:
        `fid` and `kid` or, with other features, `frechet_distance` and `kernel_distance`. Each has a `_floor`, between
        two halves of the real tiles, and the figure to set against that, `_at_floor_size`.
    """
    check_positive(tile_size=tile_size, max_tiles=max_tiles, z_step=z_step)
    sides = _at_one_scale([list(map(_as_8_bit, _images(*side, mpp))) for side in ((fake, fake_mpp), (real, real_mpp))])
    height, width = (
        np.min([(image.height, image.width) for side in sides for image in side], 0).clip(max=tile_size).tolist()
    )
    extract, name = load_extractor(features, weights)
    ours, theirs = (tile_features(side, (height, width), max_tiles, extract) for side in sides)

    rng, size = np.random.default_rng(0), min(len(ours), len(theirs) // 2)
    some, (first, second) = rng.permutation(ours)[:size], np.split(rng.permutation(theirs)[: 2 * size], 2)
    frechet, kernel = distance_names(name)
    result: dict[str, Any] = {"features": name, "fake_tiles": len(ours), "real_tiles": len(theirs)}
    result |= {"tile_shape": [height, width], "floor_size": size}
    for suffix, pair in (("", (ours, theirs)), ("_floor", (first, second)), ("_at_floor_size", (some, second))):
        mean, deviation = kernel_distance(*pair)
        result |= {f"{frechet}{suffix}": frechet_distance(*pair), f"{kernel}{suffix}": mean}
        result |= {} if suffix else {f"{kernel}_std": deviation}
    return result
