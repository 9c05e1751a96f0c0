"""What shows the nuclei in an image: haematoxylin in H&E, and brightness in fluorescence."""

import numpy as np
from skimage.color import hed_from_rgb

from slidefree.errors import InputError, check_choice
from slidefree.imaging.colorize import nuclear_channels
from slidefree.imaging.image import Image
from slidefree.imaging.tissue import BLACK, detect_tissue
from slidefree.intensity import MODALITIES, apply_window, full_scale_window

MAX_VOXELS = 2**30  # Segmenting takes about 20 bytes for each.


def check_size(image: Image) -> None:
    if (voxels := image.depth * image.height * image.width) > MAX_VOXELS:
        raise InputError(
            f"{image.source}: has {voxels:,} voxels, and nuclei are found in at most {MAX_VOXELS:,}. Cut out a region."
        )


def haematoxylin(rgb: np.ndarray) -> np.ndarray:
    """(...) optical density, from (..., 3) in [0, 1], by Ruifrok and Johnston's stain vectors."""
    density = -np.log(np.maximum(rgb, 1 / 64))
    return np.asarray((density @ hed_from_rgb[:, 0].astype(np.float32)).clip(0) * (rgb.max(-1) > BLACK / 8))


def modality_of(image: Image, modality: str | None) -> str:
    if modality is not None:
        check_choice("modality", modality, MODALITIES)
        return modality
    return detect_tissue(image.select_slice(image.depth // 2)).modality if image.channels == 3 else "fluorescence"


def nuclear_signal(image: Image, modality: str) -> np.ndarray:
    """(Z, Y, X) float32, high in nuclei."""
    check_size(image)
    if modality == "he":
        if image.channels != 3:
            raise InputError(f"{image.source}: has {image.channels} channel(s), and H&E has three. Check --modality.")
        white = full_scale_window(image.plane(image.depth // 2))
        return np.stack([haematoxylin(apply_window(image.plane(z), white)) for z in range(image.depth)])
    named = nuclear_channels(image)
    if image.rgb:  # A picture of one dye, in whatever colour.
        return np.stack([image.plane(z).max(-1) for z in range(image.depth)]).astype(np.float32)
    if image.channels > 1 and len(named) != 1:
        raise InputError(
            f"{image.source}: which channel shows the nuclei? Give --channels from: {image.channel_listing()}."
        )
    signal = image.select_channels(named or None).volume()[..., 0].astype(np.float32)
    known = np.isfinite(signal)
    top, low = signal.max(where=known, initial=-np.inf), signal.min(where=known, initial=np.inf)
    rest = signal.max(where=known & (signal < top), initial=-np.inf)
    if low < rest and top - rest > (rest - low) / 4:  # Hot or saturated pixels, standing clear of all others.
        known &= signal < top
    return signal if known.all() else np.where(known, signal, signal.min(where=known, initial=0))
