"""Arrays, and PNG and JPEG pictures."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.errors import InputError
from slidefree.imaging.image import Image, Level
from slidefree.imaging.readers.layout import check_decoded_size, resolve_layout
from slidefree.intensity import as_array

MAX_TRAILING_CHANNELS = 8  # No image is this narrow, so so short a last axis holds channels.


def guess_axes(shape: tuple[int, ...], dtype: np.dtype) -> str:
    """Labels for a bare array. A leading axis stays unnamed."""
    trailing = ""
    if len(shape) > 2 and shape[-1] <= MAX_TRAILING_CHANNELS:
        trailing = "S" if shape[-1] == 3 or (shape[-1] == 4 and dtype == np.uint8) else "C"
    return f"YX{trailing}".rjust(len(shape), "Q")


def open_array(data: Any, axes: str | None) -> Image:
    """Arrays of h5py, zarr and dask stay where they are, and are sliced on demand."""
    array = data if isinstance(getattr(data, "dtype", None), np.dtype) else as_array(data)
    if array.ndim < 2:
        raise InputError(f"the array: has shape {array.shape}. Pass an image, a stack or a path.")
    stored = guess_axes(array.shape, array.dtype)
    if stored.startswith("QY") and len(array) == 1:
        stored = stored.replace("Q", "Z")  # A stack of one slice gives a stack back.
    layout = resolve_layout("the array", stored, array.shape, axes)
    return layout.image("the array", [layout.level(array)], array.dtype)


def open_picture(path: Path, axes: str | None) -> Image:
    """A PNG or JPEG file, whose dpi describes a print and is ignored. It has no axes to relabel."""
    import cv2
    from PIL import JpegImagePlugin, PngImagePlugin

    with path.open("rb") as file:
        header = file.read(26)
    is_png = header.startswith(b"\x89PNG")
    # The plugins read the header alone, without the limit on pixels that `PIL.Image.open` sets below a slide's size.
    plugin = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
    with plugin(path) as picture:
        width, height = picture.size
        grey = header[25] in (0, 4) if is_png else picture.mode == "L"
        alpha = is_png and (header[25] in (4, 6) or (not grey and "transparency" in picture.info))
    dtype = np.dtype(np.uint16 if is_png and header[24] == 16 else np.uint8)
    shape = height, width, (1 if grey else 3) + alpha
    check_decoded_size(path, shape, dtype.itemsize)

    @cache
    def decode() -> np.ndarray:
        if not is_png:
            with plugin(path) as picture:
                return np.asarray(picture.convert("L" if grey else "RGB")).reshape(shape)
        # Pillow would cut 16-bit colour to 8 bits.
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise ValueError("the PNG data is incomplete")
        return np.atleast_3d(pixels)[..., ([0] if grey else [2, 1, 0]) + [3] * alpha]

    level = Level(height, width, lambda _, rows, columns: decode()[rows, columns])
    image = resolve_layout(path, "YXS", shape, None).image(path, [level], dtype, alpha=alpha)
    return replace(image, no_mpp_reason="PNG and JPEG files record no pixel size")
