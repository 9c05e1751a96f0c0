"""What both image processors need: intensity windows and channel mixing.

This file is copied into every saved model folder, so it imports nothing of slidefree.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

MODALITIES = ("he", "fluorescence")
SLIDE_PERCENTILES = (0.1, 99.9)


def as_array(image: Any) -> np.ndarray:
    """A Pillow image, tensor or array as an array with every bit of its values."""
    if getattr(image, "mode", None) in ("P", "PA", "LA", "CMYK", "YCbCr"):
        image = image.convert("RGB")
    return np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)


def ordinary_values(values: np.ndarray) -> np.ndarray:
    """The finite values without the largest, which is where saturated and hot pixels pile up."""
    finite = values[np.isfinite(values)]
    if finite.size == 0:
        return np.zeros(1, values.dtype)
    rest = finite[finite < finite.max()]
    return rest if rest.size and rest.min() < rest.max() else finite


def percentile_window(values: np.ndarray, percentiles: Sequence[float], *, joint: bool = False) -> np.ndarray:
    """The (2, C) low and high ends of each channel of (..., C) values.

    `joint` gives all channels the widest of them. That suits an RGB picture, whose unused colours hold only noise.
    """
    channels = values.reshape(-1, values.shape[-1]).T
    window = np.array([np.percentile(ordinary_values(channel), percentiles) for channel in channels]).T
    return np.repeat([[window.min()], [window.max()]], len(channels), axis=1) if joint else window


def full_scale_window(values: np.ndarray) -> np.ndarray:
    """The (2, C) window from black to the white of a bright-field camera, whose bit depth the values show."""
    white = 255.0
    if values.dtype != np.uint8:
        brightest = percentile_window(values, (0, 99)).max()
        depths = (1.0, 255.0, 1023.0, 4095.0, 16383.0, 65535.0)
        # The slack lets through the overshoot that resampling leaves in float images.
        white = next((depth for depth in depths if brightest <= 1.1 * depth), float(brightest))
    return np.repeat([[0.0], [white]], values.shape[-1], axis=1)


def slide_window(
    values: np.ndarray, modality: str, *, rgb: bool, percentiles: Sequence[float] = SLIDE_PERCENTILES
) -> np.ndarray:
    """The (2, C) intensities that the encoder takes for 0 and 1, from (..., C) tissue pixels of one slide."""
    return full_scale_window(values) if modality == "he" else percentile_window(values, percentiles, joint=rgb)


def apply_window(pixels: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Map (..., C) pixels onto [0, 1] in float32. NaN and flat channels become 0."""
    low, high = np.asarray(window, np.float64)
    gain = 1 / np.where(high > low, high - low, np.inf)
    with np.errstate(invalid="ignore"):
        scaled = np.subtract(pixels, low.astype(np.float32), dtype=np.float32) * gain.astype(np.float32)
    return np.fmin(np.fmax(scaled, 0, out=scaled), 1, out=scaled)  # Unlike clip, fmax replaces NaN.


def channel_matrix(count: int, stored: Sequence[Sequence[float]] | None = None) -> np.ndarray:
    """The (3, count) matrix that turns a modality's channels into a network's three."""
    if stored is not None:
        if len(stored[0]) != count:
            raise ValueError(f"the model was trained on {len(stored[0])} channel(s) and the image has {count}")
        return np.array(stored, np.float32)
    if count > 3:
        raise ValueError(f"the image has {count} channels and the model stores no way to map them onto its three")
    return np.array({1: [[1], [1], [1]], 2: [[1, 0], [0, 1], [0.5, 0.5]], 3: np.eye(3)}[count], np.float32)


class SavesIntensityModule:
    """Makes a processor's `save_pretrained` replace the forwarding `intensity.py` with this file."""

    def to_json_file(self, json_file_path: str | os.PathLike[str]) -> None:
        # `save_pretrained` calls this after it copies the code and before it uploads.
        super().to_json_file(json_file_path)  # type: ignore[misc]
        copy = Path(json_file_path).with_name("intensity.py")
        if copy.exists():
            shutil.copyfile(__file__, copy)
