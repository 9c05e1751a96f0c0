"""Intermediate images that wait on disk, so that memory stays bounded."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import h5py

from slidefree.errors import InputError
from slidefree.imaging.image import Image
from slidefree.imaging.readers import open_image
from slidefree.imaging.write import write_image
from slidefree.provenance import make_record

SMALL_PIXELS = 4096**2  # An image up to this size is read quickly in any order.


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="slidefree-", ignore_cleanup_errors=True) as folder:
        try:
            yield Path(folder)
        except OSError as error:
            raise InputError(f"{folder}: cannot be written ({error}). Free some space, or set TMPDIR.") from error


@contextmanager
def scratch_array(shape: tuple[int, ...], chunks: tuple[int, ...]) -> Iterator[h5py.Dataset]:
    """A float32 array on disk. Unlike a memory map, it does not add to the process's size as it fills."""
    with scratch_folder() as folder, (folder / "array").open("w+b") as handle, h5py.File(handle, "w") as file:
        yield file.create_dataset("array", shape, "float32", chunks=tuple(map(min, shape, chunks)))


@contextmanager
def with_pyramid(image: Image) -> Iterator[Image]:
    """The image, or a tiled, pyramidal copy of a large flat one, which would be decoded anew for every turned view."""
    if len(image.levels) > 1 or image.height * image.width <= SMALL_PIXELS or image.alpha:
        yield image
        return
    with scratch_folder() as folder:
        write_image(folder / "copy.ome.tif", image, make_record("scratch"), description="Building a pyramid")
        yield replace(image, levels=open_image(folder / "copy.ome.tif").levels)
