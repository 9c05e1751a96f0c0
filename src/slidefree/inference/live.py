"""Staining at the microscope."""

import math

import numpy as np

from slidefree.errors import InputError
from slidefree.imaging import open_image
from slidefree.inference.loading import ModelSource
from slidefree.inference.stain_networks import Network
from slidefree.inference.stainer import Stainer


class LiveStainer:
    """Stains frame after frame, with the intensity window and the style of the first, so that colours hold still.

    Example:
        >>> live = slidefree.LiveStainer("student", mpp=0.5)
        >>> for frame in camera:
        ...     show(live(frame))

    Args:
        z_step: The distance in µm between the slices of a sweep through focus, if frames are such sweeps.
    """

    def __init__(
        self, model: ModelSource, *, mpp: float | None = None, z_step: float | None = None, precision: str = "auto"
    ) -> None:
        self._stainer, self._mpp, self._z_step = Stainer(model, precision=precision), mpp, z_step
        self.reset()

    def reset(self) -> None:
        """Measure anew on the next frame, after a change of specimen or exposure."""
        self._window: np.ndarray | None = None
        self._networks: dict[tuple[int, ...], Network] = {}

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """The (Y, X, 3) uint8 stain of a raw (Y, X) frame, or of the middle slice of a (Z, Y, X) sweep."""
        if (frame := np.asarray(frame)).ndim not in (2, 3) or min(frame.shape[-2:]) <= 4:
            raise InputError(f"The frame has shape {frame.shape}. Give one channel, as (Y, X) or (Z, Y, X).")
        image = open_image(frame, axes="ZYX"[-frame.ndim :], mpp=self._mpp, z_step=self._z_step)
        view, found = self._stainer.view(image, self._window)
        if found["window"] is not None and np.ptp(window := np.array(found["window"])):  # Not with the shutter shut.
            self._window = window
        if (size := frame.shape[-2:]) not in self._networks:
            self._networks[size] = self._stainer.network(view, repeats=math.inf)
        bands = self._stainer.bands(
            view, *size, network=self._networks[size], slices=[view.depth // 2], description=None
        )
        return np.concatenate(list(bands))
