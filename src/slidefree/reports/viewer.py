"""One self-contained page on which to look through a stained volume beside its input."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import PIL.Image

from slidefree.errors import InputError
from slidefree.imaging import Image
from slidefree.imaging.resample import resize_labels, resized
from slidefree.imaging.tissue import displayed
from slidefree.intensity import full_scale_window, percentile_window
from slidefree.outputs import check_replaceable, staged_file
from slidefree.parallel import map_ahead
from slidefree.reports.pages import render
from slidefree.sampling import spread

PAGE_BYTES, MAX_PIXELS, MAX_SIDE, MAX_SLICES = 28_000_000, 80_000_000, 4096, 128
MARK = b'<meta name="generator" content="slidefree viewer">'
COLOURS = {"kept": (0, 200, 83), "invented": (255, 145, 0), "missed": (0, 176, 255), "doubt": (255, 234, 0)}


@dataclass(frozen=True)
class Outlines:
    name: str  # One of COLOURS.
    labels: np.ndarray  # (Z, Y, X)
    chosen: np.ndarray  # Which of them to draw.


def check_page(path: Path) -> None:
    if path.suffix.lower() != ".html":
        raise InputError(f"{path}: the viewer's name must end in .html.")
    check_replaceable(path, ours=path.is_file() and MARK in path.read_bytes()[:400])


def _url(kind: str, encoded: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encoded).decode()}"


def _jpeg(picture: np.ndarray, budget: int) -> str:
    """At the best quality that fits, and at a smaller size if none does."""
    while True:
        for quality in (88, 75, 60, 45):
            encoded = cv2.imencode(".jpg", picture[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, quality))[1]
            if len(encoded) * 4 / 3 <= budget:
                return _url("jpeg", encoded.tobytes())
        picture = cv2.resize(picture, None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA)


def _outline(layer: Outlines, z: int, shape: tuple[int, int]) -> str:
    """A solid edge and a faint fill, which the side views need."""
    labels = resize_labels(layer.labels[z], shape)
    inside = labels > 0
    inside[inside] = np.isin(labels[inside], layer.chosen)
    width = 1 + max(shape) // 1200  # So that it still shows when the page shrinks it.
    padded = np.pad(labels, width)
    sides = [padded[y * width :, x * width :][: shape[0], : shape[1]] for y, x in ((0, 1), (2, 1), (1, 0), (1, 2))]
    edge = np.any([side != labels for side in sides], 0)
    return _overlay(inside * (np.uint8(1) + edge), layer.name, (0, 30, 255))


def _veil(doubt: np.ndarray) -> str:
    """In four steps, of which the lowest is clear."""
    return _overlay((doubt // 64).astype(np.uint8), "doubt", (0, 70, 140, 210))


def _overlay(levels: np.ndarray, name: str, opacities: tuple[int, ...]) -> str:
    picture, encoded = PIL.Image.fromarray(levels), BytesIO()
    picture.putpalette(COLOURS[name] * len(opacities))
    picture.save(encoded, "PNG", transparency=bytes(opacities), bits=2)
    return _url("png", encoded.getvalue())


def _window(image: Image) -> np.ndarray:
    """One for the whole volume, so that the slices do not flicker."""
    boxes = image.sample_boxes(128, 64)
    sample = np.concatenate([image.read(y, x, h, w, z=z).reshape(-1, image.channels) for z, y, x, h, w in boxes])
    return full_scale_window(sample) if image.rgb else percentile_window(sample, (0.1, 99.9))


def write_viewer(
    path: Path,
    left: Image,
    right: Image,
    outlines: Sequence[Outlines] = (),
    facts: Mapping[str, str] | None = None,
    *,
    doubt: Image | None = None,
) -> None:
    """The page stays under 30 MB, by lowering the quality and then the size of its pictures."""
    if abs(math.log(left.height / left.width * right.width / right.height)) > 0.05 or (left.depth > 1) != (
        right.depth > 1
    ):
        raise InputError(
            f"{left.source} is {left.shape} and {right.source} is {right.shape}. Give images of one field."
        )
    slices = spread(right.depth, MAX_SLICES).tolist()
    sides = right.height, right.width
    scale = min(1, MAX_SIDE / max(sides), math.sqrt(MAX_PIXELS / len(slices) / math.prod(sides)))
    height, width = (max(1, round(side * scale)) for side in sides)
    drawn = {
        layer.name: list(map_ahead(lambda z, layer=layer: _outline(layer, z, (height, width)), slices))  # type: ignore[misc]
        for layer in outlines
    }
    if doubt is not None:
        coarse = resized(doubt, max(1, height // 2), max(1, width // 2))
        drawn["doubt"] = list(map_ahead(lambda z: _veil(coarse.plane(z)[..., 0]), slices))
    spent = sum(len(url) for urls in drawn.values() for url in urls)
    budget = max(PAGE_BYTES - spent, PAGE_BYTES // 4) // (2 * len(slices))

    def pictures(image: Image) -> list[str]:
        window, small = _window(image), resized(image, height, width)

        def picture(z: int) -> str:
            plane = small.plane(int((z + 0.5) * image.depth / right.depth))
            return _jpeg(displayed(plane, "he", window), budget)

        return list(map_ahead(picture, slices))

    mpp, z_step = right.mpp or left.mpp, right.z_step or left.z_step
    volume = {"width": width, "height": height, "slices": slices, "zStep": z_step, "outlines": drawn}
    volume |= {"left": pictures(left), "right": pictures(right), "mpp": mpp and mpp / scale}
    legend = [(layer.name, str(len(layer.chosen)), COLOURS[layer.name]) for layer in outlines]
    legend += [("doubt", "", COLOURS["doubt"])] * (doubt is not None)
    names = [Path(image.source).name for image in (left, right)]
    with staged_file(path) as staged:
        render(staged, "viewer.html", volume=volume, legend=legend, names=names, facts=facts or {})
