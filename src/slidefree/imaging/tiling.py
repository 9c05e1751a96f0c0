"""Tile grids: side by side for embedding, and overlapping with blend weights for staining."""

import math
from dataclasses import dataclass

import numpy as np

from slidefree.errors import InputError
from slidefree.imaging.image import Image
from slidefree.imaging.resample import SAME_SCALE

MIN_EXTENT, MAX_EXTENT = 4, 16_384  # Level-0 pixels a tile may span. Outside that, a unit is surely wrong.


def tile_extent(image: Image, tile_size: int, tile_mpp: float) -> int:
    """The level-0 pixels that a tile of `tile_size` pixels at `tile_mpp` spans."""
    scale = tile_mpp / image.require_mpp()
    extent = tile_size if abs(scale - 1) < SAME_SCALE else round(tile_size * scale)
    if not MIN_EXTENT <= extent <= MAX_EXTENT:
        raise InputError(
            f"{image.source}: at {image.mpp:g} µm per pixel, a tile of {tile_size * tile_mpp:g} µm spans {extent} "
            f"pixels, outside {MIN_EXTENT} to {MAX_EXTENT}. Check that --mpp and --tile-mpp are in µm."
        )
    return extent


def mask_coverage(mask: np.ndarray, shape: tuple[int, int], ys: np.ndarray, xs: np.ndarray, extent: int) -> np.ndarray:
    """The (len(ys), len(xs)) share of each square that a coarse mask of an image of `shape` covers."""

    def overlap(starts: np.ndarray, length: int, cells: int) -> np.ndarray:
        edges = np.linspace(0, length, cells + 1)
        shared = np.minimum(starts[:, None] + extent, edges[1:]) - np.maximum(starts[:, None], edges[:-1])
        return (shared.clip(0) / min(extent, length)).astype(np.float32)

    return overlap(ys, shape[0], mask.shape[0]) @ mask.astype(np.float32) @ overlap(xs, shape[1], mask.shape[1]).T


def coverage_at(mask: np.ndarray, shape: tuple[int, int], coords: np.ndarray, extent: int) -> np.ndarray:
    """`mask_coverage` for the (N, 2) (x, y) corners of some tiles of a grid."""
    (xs, columns), (ys, rows) = (np.unique(values, return_inverse=True) for values in coords.T)
    return mask_coverage(mask, shape, ys, xs, extent)[rows, columns]


def tissue_tiles(
    mask: np.ndarray, shape: tuple[int, int], extent: int, *, min_tissue: float, edges: bool = True
) -> np.ndarray:
    """The (N, 2) level-0 (x, y) corners of the grid cells that hold enough tissue, row by row.

    A cell that overhangs the edge is moved inward, so that its tissue is kept and the encoder sees no padding.
    Without `edges` it is left out, and no two tiles overlap.
    """
    ys, xs = (np.arange(0, length if edges else length - extent + 1, extent) for length in shape)
    rows, columns = (mask_coverage(mask, shape, ys, xs, extent) >= min_tissue - 1e-6).nonzero()
    last = np.maximum(np.array(shape[::-1]) - extent, 0)
    return np.minimum(np.column_stack([xs[columns], ys[rows]]), last).astype(np.int64)


@dataclass(frozen=True)
class BlendAxis:
    """Overlapping tiles along one axis. At every pixel the weights of its tiles sum to one."""

    starts: list[int]
    weights: np.ndarray  # (tiles, size)

    @property
    def size(self) -> int:
        return int(self.weights.shape[1])


def blend_axis(length: int, tile: int, *, min_overlap: float = 0.1, stride: int = 1) -> BlendAxis:
    """The fewest evenly spread tiles that cover `length` pixels. A short axis gets one short tile.

    They start at multiples of `stride`, which must divide `length` and `tile`.
    """
    size = min(tile, length)
    count = math.ceil((length - size) / stride / max(1, round(tile * (1 - min_overlap) / stride - 0.5 / stride))) + 1
    starts = (stride * np.linspace(0, (length - size) // stride, count).round().astype(int)).tolist()
    # A raised cosine: the zero padding of the convolutions makes a tile least reliable at its edge.
    taper = np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2
    total = np.zeros(length)
    for start in starts:
        total[start : start + size] += taper
    return BlendAxis(starts, np.array([taper / total[start : start + size] for start in starts], np.float32))
