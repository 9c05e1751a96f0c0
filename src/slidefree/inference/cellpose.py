"""Cellpose-SAM on single planes. Its own downloader turns off TLS checks for the whole process, so it is never used."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download

from slidefree.errors import InputError, reading, require
from slidefree.imaging.resample import resize_array, resize_labels
from slidefree.inference.loading import default_device
from slidefree.inference.precision import resolve_precision
from slidefree.intensity import apply_window, percentile_window

REPOSITORY, WEIGHTS = "mouseland/cellpose-sam", "cpsam"
DIAMETER_PX = 30  # Of the objects that the network knows best.
WITHOUT = "Give a Cellpose file with --weights, or use --segmenter classical, which needs none."


def find_weights(source: str | os.PathLike[str] | None) -> Path:
    """A file, a folder from `train nuclei` or a Hub name. Cellpose would answer a wrong path with a download."""
    name = os.fspath(source or REPOSITORY)
    for path in (Path(name), Path(name, WEIGHTS)):
        if path.is_file():
            return path.absolute()
    try:
        return Path(hf_hub_download(name, WEIGHTS))
    except Exception as error:  # The Hub client's failures share no type.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: Cellpose's weights cannot be had there ({cause}). {WITHOUT}") from error


def normalised(signal: np.ndarray) -> np.ndarray:
    """Cellpose's scaling, but once for the volume: slice by slice, it would blow up the noise of an empty one."""
    sample = signal.ravel()[:: (signal.size >> 22) | 1, None]
    return apply_window(signal[..., None], percentile_window(sample, (1, 99.9)))[..., 0]


def network_shape(shape: Sequence[int], steps: Sequence[float], diameter: float) -> list[int]:
    """The size at which a plane has square pixels, and its nuclei the size that the network knows."""
    return [max(1, round(side * step * DIAMETER_PX / diameter)) for side, step in zip(shape, steps, strict=True)]


class Cellpose:
    def __init__(self, weights: Path) -> None:
        models, device = require("cellpose.models", package="cellpose", purpose="Cellpose"), default_device()
        with reading(weights):
            stored = {name.removeprefix("module.") for name in torch.load(weights, "cpu", weights_only=True, mmap=True)}
            half = resolve_precision("auto", device) == "bf16"
            self.model: Any = models.CellposeModel(pretrained_model=str(weights), device=device, use_bfloat16=half)
        # Cellpose itself leaves missing weights random.
        if missing := [name for name in self.model.net.state_dict() if name not in stored and "diam_" not in name]:
            raise InputError(
                f"{weights}: lacks {len(missing)} of Cellpose-SAM's tensors, such as {missing[0]}. {WITHOUT}"
            )

    def __call__(self, plane: np.ndarray, steps: Sequence[float], diameter: float) -> np.ndarray:
        """2D labels of a `normalised` plane, whose pixels are `steps` µm apart."""
        pixels = resize_array(plane[..., None], *network_shape(plane.shape, steps, diameter))
        masks = self.model.eval(pixels, channel_axis=2, normalize=False)[0]
        return resize_labels(masks.reshape(pixels.shape[:2]), plane.shape)
