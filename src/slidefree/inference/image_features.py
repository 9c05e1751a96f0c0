"""Features of 8-bit colour tiles, on which realism is measured."""

import os
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import numpy as np
import torch

from slidefree.errors import InputError, reading, require
from slidefree.inference.encoder import Encoder
from slidefree.inference.loading import default_device

INCEPTION, SHORT_NAMES = "inception", {"dinov2": "facebook/dinov2-small"}
Extractor = Callable[[np.ndarray], np.ndarray]  # From (N, H, W, 3) uint8 to (N, D).


def _inception(weights: str | os.PathLike[str] | None) -> Extractor:
    """The TensorFlow Inception-v3 of torch-fidelity. Any other gives figures that are not FID."""
    library = require("torch_fidelity.feature_extractor_inceptionv3", package="torch-fidelity", purpose="FID")
    if weights is not None:
        if not Path(weights).is_file():
            raise InputError(f"{weights}: no such file. Check --weights.")
        with reading(weights):
            tensors = torch.load(weights, "cpu", weights_only=True)
    else:
        try:
            tensors = torch.hub.load_state_dict_from_url(library.URL_INCEPTION_V3, check_hash=True, weights_only=True)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"{library.URL_INCEPTION_V3}: Inception's weights cannot be had ({error}). Give that file with "
                "--weights, or use --features dinov2, whose distances are not FID and KID."
            ) from error
    # torch-fidelity would unpickle a file without limits, so it gets only what has passed as tensors.
    torch.save(tensors, checked := BytesIO())
    checked.seek(0)
    with reading(weights or INCEPTION):
        network = library.FeatureExtractorInceptionV3(INCEPTION, ["2048"], checked).to(default_device())
    return lambda tiles: network(torch.from_numpy(tiles).to(default_device()).permute(0, 3, 1, 2))[0].cpu().numpy()


def distance_names(features: str) -> tuple[str, str]:
    """What the Fréchet and the kernel distance are called on these features."""
    return ("fid", "kid") if features == INCEPTION else ("frechet_distance", "kernel_distance")


def load_extractor(features: str, weights: str | os.PathLike[str] | None = None) -> tuple[Extractor, str]:
    """The function and its name, for "inception", "dinov2", or any encoder's folder or Hub name."""
    if features.casefold() == INCEPTION:
        return _inception(weights), INCEPTION
    if weights is not None:
        raise InputError("--weights is for Inception. Give another encoder's folder as --features.")
    encoder = Encoder(SHORT_NAMES.get(features.casefold(), features), precision="fp32")

    def extract(tiles: np.ndarray) -> np.ndarray:
        return encoder(encoder.processor.resize_tiles(torch.from_numpy(tiles).permute(0, 3, 1, 2))).cpu().numpy()

    return extract, encoder.short_name
