"""One plane through a specimen, as amounts of what the stains bind."""

from dataclasses import dataclass

import cv2
import numpy as np

from slidefree.data.simulator.anatomy import OUTLINE_ANGLES, Specimen, gland_outline

SUBPIXEL = 4  # Bits, for OpenCV's drawing.
STROMA, EPITHELIUM, LUMEN = 0, 1, 2


@dataclass(frozen=True)
class Field:
    """A rectangle of pixels in a specimen."""

    top: int
    left: int
    height: int
    width: int
    mpp: float

    def places(self, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The x and y of each pixel's centre, or of each square of `stride` pixels."""
        spans = (self.left, self.width), (self.top, self.height)
        centres = ((start + stride * (np.arange(count // stride) + 0.5)) * self.mpp for start, count in spans)
        x, y = np.meshgrid(*(values.astype(np.float32) for values in centres))
        return x, y

    def enlarged(self, coarse: np.ndarray) -> np.ndarray:
        return cv2.resize(coarse, (self.width, self.height), interpolation=cv2.INTER_LINEAR)

    def near(self, objects: np.ndarray, reach: float) -> np.ndarray:
        x, y = objects["x"] / self.mpp - self.left, objects["y"] / self.mpp - self.top
        margin = reach / self.mpp
        return np.flatnonzero((x > -margin) & (x < self.width + margin) & (y > -margin) & (y < self.height + margin))

    def polygons(self, points: np.ndarray) -> np.ndarray:
        """Places given as x + iy, in the fixed-point pixels that OpenCV draws with."""
        pixels = np.stack([points.real / self.mpp - self.left, points.imag / self.mpp - self.top], -1) - 0.5
        return np.rint(pixels * 2**SUBPIXEL).astype(np.int32)


@dataclass(frozen=True)
class Section:
    labels: np.ndarray  # int32: one more than the nucleus's index in the specimen, or 0.
    chromatin: np.ndarray  # float32, about 1 in a nucleus. Binds haematoxylin and the nuclear dye.
    protein: np.ndarray  # float32, about 1 in dense collagen. Binds eosin.


def _draw_glands(specimen: Specimen, field: Field, z: float) -> np.ndarray:
    compartments = np.full((field.height, field.width), STROMA, np.uint8)
    glands = specimen.glands[field.near(specimen.glands, 110), None]
    for kind, inset in ((EPITHELIUM, 0), (LUMEN, glands["wall"])):
        for outline in field.polygons(gland_outline(glands, OUTLINE_ANGLES, z, inset)):
            cv2.fillPoly(compartments, [outline], kind, shift=SUBPIXEL)
    return compartments


def _draw_nuclei(specimen: Specimen, field: Field, z: float) -> tuple[np.ndarray, np.ndarray]:
    """The labels, and a map that is 1 in nucleoli."""
    labels, nucleoli = np.zeros((field.height, field.width), np.int32), np.zeros((field.height, field.width), np.uint8)
    near = field.near(specimen.nuclei, 12)
    near = near[np.abs(specimen.nuclei["z"][near] - z) < specimen.nuclei["c"][near]]
    nuclei, circle = specimen.nuclei[near, None], np.exp(1j * OUTLINE_ANGLES[::3])
    centres, height = nuclei["x"] + 1j * nuclei["y"], nuclei["z"] - z
    shrink = np.sqrt(1 - (height / nuclei["c"]) ** 2)
    # Filling includes the pixels that the outline touches, which adds half a pixel all round.
    a, b = (np.maximum(nuclei[axis] * shrink - field.mpp / 2, 0) for axis in "ab")
    outlines = centres + (a * circle.real + 1j * b * circle.imag) * np.exp(1j * nuclei["angle"])
    dents = [specimen.fields[name](outlines.real.ravel(), outlines.imag.ravel(), z) for name in ("dent_x", "dent_y")]
    outlines += 0.3 * (dents[0] + 1j * dents[1]).reshape(outlines.shape)
    for index, outline in zip(near.tolist(), field.polygons(outlines), strict=True):
        cv2.fillConvexPoly(labels, outline, index + 1, shift=SUBPIXEL)
    radius = np.sqrt((nuclei["nucleolus"] ** 2 - height**2 / 2).clip(0))
    for outline in field.polygons(centres + radius * circle)[radius[:, 0] > 0.3]:
        cv2.fillConvexPoly(nucleoli, outline, 1, shift=SUBPIXEL)
    return labels, nucleoli


def cut_section(specimen: Specimen, field: Field, z: float) -> Section:
    """The plane at depth `z`. The field's corner and sides must be multiples of four."""
    (x, y), coarse, noise = field.places(), field.places(4), specimen.fields
    compartments, (labels, nucleoli) = _draw_glands(specimen, field, z), _draw_nuclei(specimen, field, z)

    flow = specimen.flow(*coarse)
    along, across = (
        field.enlarged(flow.real.astype(np.float32)),
        field.enlarged((flow.imag + 1.2 * noise["wave"](*coarse, z)).astype(np.float32)),
    )
    collagen = 0.62 + 0.3 * np.tanh(
        0.9 * noise["fibres"](along / 9, across, z) + 0.8 * noise["bundles"](along / 5, across, z)
    )
    cytoplasm = 0.4 + 0.06 * noise["cytoplasm"](x, y, z)
    protein = np.where(compartments == STROMA, collagen, np.where(compartments == EPITHELIUM, cytoplasm, 0.02))
    chromatin = np.array([0.04, 0.13, 0.0], np.float32)[
        compartments
    ]  # The RNA of the cytoplasm takes some nuclear stain.

    inside = labels > 0
    nuclei = specimen.nuclei[["chromatin", "clumping"]][labels[inside] - 1]
    rim = 1 - cv2.blur(inside.astype(np.float32), (3, 3))[inside]  # Chromatin lines the nuclear envelope.
    grain = noise["chromatin"](x[inside], y[inside], z)
    chromatin[inside] = nuclei["chromatin"] * (
        1 + nuclei["clumping"] * grain + 0.4 * rim + 0.7 * nucleoli[inside]
    ).clip(0.1)
    protein[inside] = 0.25

    tissue = field.enlarged(specimen.regions.inside(*coarse).astype(np.float32))
    return Section(labels, chromatin * tissue, (protein * tissue).astype(np.float32))
