"""Open anything as an `Image`."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.errors import InputError, check_positive, reading
from slidefree.imaging.image import Channels, Image
from slidefree.imaging.readers.arrays import open_array, open_picture
from slidefree.imaging.readers.folder import open_slices
from slidefree.imaging.readers.microscopes import open_czi, open_nd2
from slidefree.imaging.readers.scanners import open_scan
from slidefree.imaging.readers.tiff import open_tiff
from slidefree.imaging.readers.zarr import is_zarr, open_zarr

ImageSource = str | os.PathLike[str] | np.ndarray | Image

READERS = {
    **dict.fromkeys((".tif", ".tiff", ".svs", ".btf", ".tf8", ".lsm", ".qptiff"), open_tiff),
    **dict.fromkeys((".ndpi", ".mrxs", ".scn", ".bif", ".vms", ".vmu", ".svslide", ".dcm"), open_scan),
    **dict.fromkeys((".png", ".jpg", ".jpeg"), open_picture),
    ".czi": open_czi,
    ".nd2": open_nd2,
}


def image_id(path: str | os.PathLike[str]) -> str:
    """A file's name without its image extension. `.ome.tif` counts as one, and other dots stay."""
    extensions = "|".join(re.escape(suffix) for suffix in (*READERS, ".zarr"))
    name = Path(os.path.abspath(path)).name
    return re.sub(rf"(\.ome)?({extensions})$", "", name, flags=re.IGNORECASE)


def is_image(path: Path) -> bool:
    """Whether a folder's entry is an image, and not clutter such as `Thumbs.db` or `._z1.tif`."""
    return not path.name.startswith(".") and (is_zarr(path) if path.is_dir() else path.suffix.lower() in READERS)


def images_in(folder: Path) -> list[Path]:
    return sorted(filter(is_image, folder.iterdir()))


def open_image(
    source: ImageSource,
    *,
    mpp: float | None = None,
    z_step: float | None = None,
    axes: str | None = None,
    override: bool = True,
) -> Image:
    """Open a file, an OME-Zarr store, a folder of slices or an array.

    Args:
        mpp: Pixel size in µm.
        z_step: Distance between slices in µm.
        axes: What the stored axes are, such as "ZYX" or "CYX", where the file does not say or is wrong.
        override: Whether `mpp` and `z_step` win over the file's own values, or only fill in for missing ones.
    """
    check_positive(mpp=mpp, z_step=z_step)
    if isinstance(source, Image):
        image = source
    elif isinstance(source, str | os.PathLike):
        image = _open_path(Path(source), axes)
    else:
        image = open_array(source, axes)
    if override:
        return replace(image, mpp=mpp or image.mpp, z_step=z_step or image.z_step)
    return replace(image, mpp=image.mpp or mpp, z_step=image.z_step or z_step)


def _open_path(path: Path, axes: str | None) -> Image:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    with reading(path):
        if is_zarr(path):
            image = open_zarr(path, axes)
        elif path.is_dir():
            image = open_slices(path, images_in(path), lambda file: _open_path(file, axes))
        elif path.suffix.lower() in READERS:
            image = READERS[path.suffix.lower()](path, axes)
        else:
            raise InputError(f"{path}: not a known image type. Save it as OME-TIFF, or as one of {', '.join(READERS)}.")
    return replace(image, files=(path, *image.files))


def stated_axes(source: ImageSource, axes: str | None) -> str | None:
    """The `--axes` that two sides share, unless this one is a colour picture, whose axes are plain."""
    with suppress(InputError):
        if axes and open_image(source).rgb:
            return None
    return axes


def open_plane(
    source: ImageSource,
    mpp: float | None,
    *,
    fill_mpp: float | None,
    z_step: float | None = None,
    z: int | None = None,
    axes: str | None = None,
) -> Image:
    """One side of a pair, as a 2D image. Options that both sides share apply only where they are needed.

    `mpp` overrides the file's pixel size, and `fill_mpp` stands in for a missing one.
    """
    image = open_image(
        open_image(source, mpp=mpp, axes=stated_axes(source, axes)), mpp=fill_mpp, z_step=z_step, override=False
    )
    return image.select_slice(z if image.depth > 1 else None)


def open_slide(
    source: ImageSource, *, axes: str | None, z: int | None, channels: Channels | None, **spacing: Any
) -> Image:
    """The chosen slice and channels, as a 2D image. `spacing` goes to `open_image`."""
    image = open_image(source, axes=axes, **spacing)
    if image.z_assumed and z is None and channels is not None:  # Naming channels tells what the planes are.
        image = open_image(source, mpp=image.mpp, axes="CYX")
    return image.select_slice(z).select_channels(channels)
