"""Simulated stacks, and the raw frames of a SIM mosaic."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from slidefree.data.simulator import microscopes, slides
from slidefree.data.simulator.anatomy import Specimen
from slidefree.data.simulator.patients import Patient
from slidefree.data.simulator.section import Field, cut_section
from slidefree.imaging import Image, open_image

MPP, Z_STEP = 0.5, 1.0
MARGIN, Z_MARGIN = 24, 8  # Voxels of tissue around a stack, whose light reaches into it.
SPECIMEN_SIDE = 500.0  # A stack is a field in a larger piece, so that stacks differ in what they hold.


def _field_with_glands(specimen: Specimen, side: int, rng: np.random.Generator) -> Field:
    """Of a few random fields, the one with the most nuclei, as a microscopist would choose."""
    corners = 4 * rng.integers(0, max(1, round(specimen.side / MPP - side) // 4), (3, 2))
    fields = (Field(top, left, side, side, MPP) for top, left in corners.tolist())
    return max(fields, key=lambda field: len(field.near(specimen.nuclei, 0)))


def stack_images(
    patient: Patient, *, depth: int, side: int, tumour: float, rng: np.random.Generator
) -> dict[str, Image]:
    """One stack as `bit` and `fluorescence`, with its truth: `nuclei` labels and each plane's `he`."""
    depths = np.arange(-Z_MARGIN, depth + Z_MARGIN) * Z_STEP
    extent = max(SPECIMEN_SIDE, (side + 2 * MARGIN) * MPP)
    specimen = Specimen(
        rng, patient, side=extent, z_range=(depths[0] - 4, depths[-1] + 4), tumour=tumour, bounded=False
    )
    field = _field_with_glands(specimen, side + 2 * MARGIN, rng)
    sections = [cut_section(specimen, field, z) for z in depths]
    core = np.s_[Z_MARGIN:-Z_MARGIN, MARGIN:-MARGIN, MARGIN:-MARGIN]
    labels = np.stack([section.labels for section in sections])[core]
    arrays = {
        "bit": (microscopes.bit(sections, field, patient, Z_STEP, rng)[core], "ZYX"),
        "fluorescence": (microscopes.widefield(sections, patient, MPP, Z_STEP, rng)[core], "ZYXC"),
        "nuclei": (np.searchsorted(np.union1d(labels, 0), labels).astype(np.uint16), "ZYX"),
        "he": (
            np.stack([microscopes.brightfield_he(section, patient, MPP, rng) for section in sections])[core],
            "ZYXS",
        ),
    }
    images = {name: open_image(array, axes=axes, mpp=MPP, z_step=Z_STEP) for name, (array, axes) in arrays.items()}
    return images | {"fluorescence": replace(images["fluorescence"], channel_names=microscopes.CHANNELS)}


def raw_mosaic(
    patient: Patient, *, fields: int, side: int, rng: np.random.Generator
) -> tuple[Image, Iterator[tuple[Image, np.ndarray]]]:
    """The true in-focus layer, and `fields` x `fields` three-phase fields, each with the stage's (x, y)."""
    pitch = round(0.85 * side)
    length = (fields - 1) * pitch + side
    length += -length % 4
    specimen = Specimen(rng, patient, side=length * MPP, z_range=slides.Z_RANGE, tumour=0.3, bounded=False)
    focus, haze = microscopes.sim_light(specimen, Field(0, 0, length, length, MPP))

    def as_image(pixels: np.ndarray, axes: str) -> Image:
        return replace(open_image(pixels, axes=axes, mpp=MPP), channel_names=microscopes.CHANNELS)

    def frames() -> Iterator[tuple[Image, np.ndarray]]:
        camera = Field(0, 0, side, side, MPP)
        for top, left in np.ndindex(fields, fields):
            seen = np.s_[top * pitch : top * pitch + side, left * pitch : left * pitch + side]
            shading = slides.vignette(camera, side, 0.5)
            raw = microscopes.sim_frames((focus[seen], haze[seen]), camera, patient, shading, rng, errors=1)
            yield as_image(raw, "ZYXC"), np.array([left, top]) * pitch * MPP + rng.normal(0, 1.0, 2)

    covered = (fields - 1) * pitch + side
    return as_image(focus[:covered, :covered], "YXC"), frames()
