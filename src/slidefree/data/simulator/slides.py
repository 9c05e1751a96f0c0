"""Whole simulated slides, as lazy images that are rendered a block at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from slidefree.data.simulator import microscopes
from slidefree.data.simulator.anatomy import Specimen
from slidefree.data.simulator.section import Field, cut_section
from slidefree.imaging.image import RGB_NAMES, Image, Level
from slidefree.imaging.readers.chunks import ChunkCache
from slidefree.imaging.resample import to_dtype
from slidefree.imaging.transform import Transform, warped

MPP = 0.5
BLOCK, MARGIN = 768, 32  # Pixels. The margin holds the reach of the optics' blur.
CAMERA = 700  # Pixels a side of the fields that a SIM slide was stitched from.
HE_DEPTH = 1.5  # The paraffin section lies so far behind the surface that SIM saw, so not all cells match.
Z_RANGE = -6.0, 7.5


def vignette(field: Field, camera: int, strength: float, origin: tuple[float, float] = (0, 0)) -> np.ndarray:
    """The illumination, which falls off towards the corners of each camera field."""
    x, y = (
        (place / field.mpp - start) % camera / camera - 0.5 for place, start in zip(field.places(), origin, strict=True)
    )
    return np.exp(-2 * strength * (x**2 + y**2))


def _rendered(
    specimen: Specimen,
    render: Callable[[Field, np.random.Generator], np.ndarray],
    names: tuple[str, ...],
    dtype: type,
    seed: int,
) -> Image:
    side = round(specimen.side / MPP)

    def block(z: int, rows: slice, columns: slice) -> np.ndarray:
        height, width = rows.stop - rows.start, columns.stop - columns.start
        sides = (length + -length % 4 + 2 * MARGIN for length in (height, width))
        field = Field(rows.start - MARGIN, columns.start - MARGIN, next(sides), next(sides), MPP)
        pixels = render(field, np.random.default_rng([seed, rows.start, columns.start]))
        return pixels[MARGIN : MARGIN + height, MARGIN : MARGIN + width].copy()

    level = ChunkCache(side, side, (BLOCK, BLOCK), block).level()
    return Image(
        source="simulated", levels=(level,), dtype=np.dtype(dtype), channel_names=names, rgb=names == RGB_NAMES, mpp=MPP
    )


def sim_slide(specimen: Specimen, seed: int) -> Image:
    """As an instrument's own software sections it: with a noise floor, faint stripes and faint joins."""

    def render(field: Field, rng: np.random.Generator) -> np.ndarray:
        light, shading = microscopes.sim_light(specimen, field), vignette(field, CAMERA, 0.15)
        a, b, c = microscopes.sim_frames(light, field, specimen.patient, shading, rng, errors=0.15).astype(np.float32)
        return to_dtype(np.sqrt(((a - b) ** 2 + (b - c) ** 2 + (a - c) ** 2) * (2 / 9)), np.dtype(np.uint16))

    return _rendered(specimen, render, microscopes.CHANNELS, np.uint16, seed)


def he_slide(specimen: Specimen, seed: int) -> Image:
    def render(field: Field, rng: np.random.Generator) -> np.ndarray:
        return microscopes.brightfield_he(cut_section(specimen, field, HE_DEPTH), specimen.patient, MPP, rng)

    return _rendered(specimen, render, RGB_NAMES, np.uint8, seed)


def class_map(specimen: Specimen, mpp: float = 4.0) -> Image:
    side = round(specimen.side / mpp)
    classes = specimen.regions.classes(*Field(0, 0, side, side, mpp).places())[..., None]
    level = Level(side, side, lambda _, rows, columns: classes[rows, columns])
    return Image(source="simulated", levels=(level,), dtype=classes.dtype, channel_names=("class",), mpp=mpp)


def remounted(slide: Image, glass: np.ndarray, rng: np.random.Generator) -> tuple[Image, Transform]:
    """The slide shrunk, bent, turned, perhaps flipped and scanned anew, and the map from the new pixels to the old."""
    mpp, shrinkage, angle = rng.uniform(0.44, 0.56), rng.uniform(0.88, 1.0), rng.uniform(0, 2 * np.pi)
    zoom = mpp / MPP / shrinkage
    side = round(1.05 * slide.width / zoom)
    linear = (
        zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * (rng.choice([1, -1]), 1)
    )
    centre = side / 2 + rng.uniform(-0.02, 0.02, 2) * side
    controls = 3 + max(3, round(side * mpp / 1000))
    bend = rng.normal(0, min(0.012 * side, 40), (controls, controls, 2))
    transform = Transform(np.column_stack([linear, slide.width / 2 - linear @ centre]), (side, side), bend)
    return replace(warped(slide, transform, fill=glass), mpp=round(mpp, 6)), transform
