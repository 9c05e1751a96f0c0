"""From an image, or from masks, to 3D nuclei."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from slidefree.errors import InputError, check_choice, check_positive
from slidefree.imaging import Image
from slidefree.imaging.nuclei.basins import without_specks
from slidefree.imaging.nuclei.classical import classical_masks
from slidefree.imaging.nuclei.merge import merge_views
from slidefree.imaging.nuclei.signal import nuclear_signal
from slidefree.progress import progress

if TYPE_CHECKING:
    from slidefree.inference.cellpose import Cellpose

SEGMENTERS, VIEWS = ("cellpose", "classical"), ("xy", "all")
SMALLEST = 0.43  # Of the usual diameter. What is smaller than a ball or a disc so wide is a speck.


def spacing_of(image: Image) -> tuple[float, float, float]:
    """µm along z, y and x. A single plane counts as 1 µm thick, so that its volumes are areas."""
    mpp = image.require_mpp()
    return image.require_z_step() if image.depth > 1 else 1.0, mpp, mpp


@dataclass(frozen=True)
class Segmenter:
    name: str = "cellpose"
    weights: str | os.PathLike[str] | None = None
    diameter: float = 8.0  # Of a usual nucleus, in µm.
    views: str = "xy"

    def __post_init__(self) -> None:
        check_choice("segmenter", self.name, SEGMENTERS)
        check_choice("views", self.views, VIEWS)
        check_positive(diameter=self.diameter)
        if self.name == "classical" and (self.weights or self.views != "xy"):
            raise InputError("--weights and --views are for Cellpose. Drop them, or drop --segmenter classical.")

    @cached_property
    def files(self) -> list[Path]:
        """The weights, if it has any."""
        if self.name == "classical":
            return []
        from slidefree.inference.cellpose import find_weights  # Late, so that the classical one waits for no torch.

        return [find_weights(self.weights)]

    @cached_property
    def network(self) -> "Cellpose":
        from slidefree.inference.cellpose import Cellpose

        return Cellpose(*self.files)

    def __call__(self, image: Image, modality: str) -> np.ndarray:
        """(Z, Y, X) int32 labels from 1."""
        spacing, width = spacing_of(image), SMALLEST * self.diameter
        if not 2 <= self.diameter / spacing[1] <= 400:
            raise InputError(
                f"{image.source}: a nucleus of {self.diameter:g} µm spans {self.diameter / spacing[1]:.1f} pixels. "
                "Check that --mpp and --diameter are in µm."
            )
        signal = nuclear_signal(image, modality)
        if self.name == "classical":
            views = {0: classical_masks(signal, spacing, self.diameter, modality)}
        else:
            views = self._cellpose_views(signal, spacing)
        del signal
        if image.depth == 1:
            return without_specks(views[0], np.pi / 4 * (width / spacing[1]) ** 2)
        return merge_views(views, spacing, np.pi / 6 * width**3)

    def _cellpose_views(self, signal: np.ndarray, spacing: tuple[float, ...]) -> dict[int, np.ndarray]:
        from slidefree.inference.cellpose import normalised

        network, signal = self.network, normalised(signal)
        views = {
            axis: np.zeros(signal.shape, np.int32)
            for axis in range(3 if self.views == "all" and len(signal) > 1 else 1)
        }
        with progress("Cellpose", sum(signal.shape[axis] for axis in views), "plane") as advance:
            for axis, masks in views.items():
                for plane, own in zip(np.moveaxis(signal, axis, 0), np.moveaxis(masks, axis, 0), strict=True):
                    own[:] = network(plane, spacing[:axis] + spacing[axis + 1 :], self.diameter)
                    advance(1)
        return views
