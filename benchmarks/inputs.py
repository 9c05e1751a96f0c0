"""Generated inputs of any size, written without holding them in memory."""

from itertools import cycle, islice
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from scipy import ndimage

from slidefree.data.simulator import slides
from slidefree.data.simulator.anatomy import Specimen
from slidefree.data.simulator.patients import Patient
from slidefree.imaging import Image
from slidefree.imaging.transform import Transform

JPEG_SIDE = 240  # As in Aperio's files, so that stored tiles and the encoder's do not line up.


def write_stack(path: Path, shape: tuple[int, int, int], mpp: float = 0.1625) -> Path:
    texture = 2000 + 2000 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape[1:]), 3)
    planes = (np.roll(texture.astype(np.uint16), 7 * z, 0) for z in range(shape[0]))
    metadata = {"axes": "ZYX", "PhysicalSizeX": mpp, "PhysicalSizeY": mpp, "PhysicalSizeZ": 0.5}
    tifffile.imwrite(
        path, planes, shape=shape, dtype=np.uint16, photometric="minisblack", metadata=metadata, bigtiff=True
    )
    return path


def write_slide(path: Path, side: int, *, tissue_share: float = 1.0) -> Path:
    """A pink JPEG slide at 0.5 µm, with a small second level. Its top rows are tissue, and the rest glass."""
    rng, count = np.random.default_rng(0), -(-side // JPEG_SIDE)

    def encoded(dye: np.ndarray) -> bytes:
        pixels = 242 * np.exp(-dye[..., None] * (0.5, 1.2, 0.5)) + rng.normal(0, 1, (*dye.shape, 1))
        return imagecodecs.jpeg8_encode(pixels.clip(0, 255).astype(np.uint8), level=80)

    noises = ndimage.gaussian_filter(rng.normal(size=(37, JPEG_SIDE, JPEG_SIDE)), 2, axes=(1, 2))
    tissue, glass = [encoded((0.7 + 2 * noise).clip(0.1)) for noise in noises], encoded(0 * noises[0])
    options = {"dtype": np.uint8, "tile": (JPEG_SIDE,) * 2, "compression": "jpeg", "photometric": "ycbcr"}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for shrink in (1, 16)[: 1 + (side > 8000)]:
            across = -(-count // shrink)
            filled = across * max(1, round(across * tissue_share))
            tiles = [*islice(cycle(tissue), filled), *[glass] * (across**2 - filled)]
            writer.write(
                iter(tiles),
                shape=(side // shrink, side // shrink, 3),
                resolution=(2e4 / shrink,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(shrink > 1),
                metadata=None,
                **options,
            )
    return path


def simulated_pair(side: int) -> tuple[Specimen, dict[str, Image], Transform]:
    """Lazy `sim`, `he` and `remounted` H&E slides of one specimen, and the way from the last to the first."""
    rng = np.random.default_rng(0)
    patient = Patient.draw("large", rng)
    specimen = Specimen(rng, patient, side=side * slides.MPP, z_range=slides.Z_RANGE, tumour=0.2, bounded=True)
    images = {"sim": slides.sim_slide(specimen, 1), "he": slides.he_slide(specimen, 0)}
    images["remounted"], truth = slides.remounted(images["he"], patient.glass, rng)
    return specimen, images, truth
