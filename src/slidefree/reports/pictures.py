"""Small pictures that let a person check a result at a glance."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from PIL.PngImagePlugin import PngInfo

from slidefree.outputs import staged_file
from slidefree.provenance import Record, parse_record

OUTLINE, GRID = (0, 200, 83), (41, 121, 255)
MIN_SIDE = 768


def _enlarged(picture: np.ndarray) -> np.ndarray:
    zoom = max(1.0, MIN_SIDE / max(picture.shape[:2]))
    return cv2.resize(picture, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)


def _boxes(picture: np.ndarray, coords: np.ndarray, extent: int, shape: tuple[int, int]) -> list[list[int]]:
    """Each tile's left, top, right and bottom in a picture of an image of `shape`."""
    scale = np.array([picture.shape[1] / shape[1], picture.shape[0] / shape[0]] * 2)
    return list(np.rint(np.hstack([coords, coords + extent]) * scale).astype(int).tolist())


def tissue_preview(
    picture: np.ndarray, mask: np.ndarray, coords: np.ndarray, extent: int, shape: tuple[int, int]
) -> np.ndarray:
    """An RGB overview with the tissue outlined in green and the tiles in blue."""
    plain = _enlarged(picture)
    drawn = plain.copy()
    for left, top, right, bottom in _boxes(drawn, coords, extent, shape):
        cv2.rectangle(drawn, (left, top), (right, bottom), GRID)
    drawn = cv2.addWeighted(drawn, 0.6, plain, 0.4, 0)
    inside = cv2.resize(mask.astype(np.float32), drawn.shape[1::-1]) > 0.5
    outlines, _ = cv2.findContours(inside.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(drawn, outlines, -1, OUTLINE, 2)


def feature_colours(features: np.ndarray) -> np.ndarray:
    """(N, 3) uint8: the three leading principal components as red, green and blue, so like tiles look alike."""
    centred = features - features.mean(0)
    components = centred @ np.linalg.eigh(centred.T @ centred)[1][:, :-4:-1]
    low, high = np.percentile(components, (2, 98), axis=0)
    return np.rint(255 * np.clip((components - low) / np.maximum(high - low, 1e-12), 0, 1)).astype(np.uint8)


def tile_map(
    picture: np.ndarray, coords: np.ndarray, colours: np.ndarray, extent: int, shape: tuple[int, int]
) -> np.ndarray:
    """An overview in grey, with each tile tinted in its colour, and overlaps in the mean of theirs."""
    plain = _enlarged(picture.mean(-1).astype(np.uint8))[..., None].repeat(3, -1)  # A dye's colour would falsify them.
    sums = np.zeros((*plain.shape[:2], 4), np.float32)
    counted = np.column_stack([colours, np.ones(len(colours))])
    for (left, top, right, bottom), colour in zip(_boxes(plain, coords, extent, shape), counted, strict=True):
        sums[top:bottom, left:right] += colour
    painted = np.where(sums[..., 3:] > 0, sums[..., :3] / sums[..., 3:].clip(1), plain).astype(np.uint8)
    return cv2.addWeighted(painted, 0.45, plain, 0.55, 0)


def save_picture(path: Path, picture: np.ndarray, record: Record) -> None:
    text = PngInfo()
    text.add_itxt("slidefree", json.dumps(record))
    with staged_file(path) as staged:
        PIL.Image.fromarray(picture).save(staged, "PNG", pnginfo=text, compress_level=3)


def stored_record(path: Path) -> Record | None:
    try:
        with PIL.Image.open(path) as picture:
            return parse_record(picture.info.get("slidefree"))
    except OSError:
        return None


def tile_sheet(lines: Mapping[str, np.ndarray], captions: Sequence[str], side: int = 128) -> np.ndarray:
    """Labelled lines of (N, H, W, 3) tiles, uint8 or in [0, 1], with a caption under each column."""

    def text(words: str, height: int) -> np.ndarray:
        blank = np.full((height, side + 4, 3), 255, np.uint8)
        return cv2.putText(
            blank, words, (4, height // 2 + 6), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0), 1, cv2.LINE_AA
        )

    def framed(tile: np.ndarray) -> np.ndarray:
        pixels = tile if tile.dtype == np.uint8 else np.rint(255 * tile.clip(0, 1)).astype(np.uint8)
        return np.pad(
            cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA),
            [(2, 2), (2, 2), (0, 0)],
            constant_values=255,
        )

    rows = [np.hstack([text(label, side + 4), *map(framed, tiles)]) for label, tiles in lines.items()]
    return np.vstack([*rows, np.hstack([text(caption, 28) for caption in ("", *captions)])])
