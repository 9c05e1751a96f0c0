"""A folder with one file per slice."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np

from slidefree.errors import InputError
from slidefree.imaging.image import Image, Level


def slice_order(folder: Path, files: list[Path]) -> list[Path]:
    """Sort by the one number that differs between the names, and refuse a gap in its even steps."""
    if not files:
        raise InputError(f"{folder}: holds no images. Give a file, or a folder with one image per slice.")
    if len(files) == 1:
        return files
    parts = [re.split(r"(\d+)", file.stem.casefold()) for file in files]
    pattern = max((name[::2] for name in parts), key=[name[::2] for name in parts[:50]].count)
    if strays := [file.name for file, name in zip(files, parts, strict=True) if name[::2] != pattern]:
        raise InputError(
            f"{folder}: {', '.join(strays[:5])} is not named like the other slices. Keep one stack in the folder."
        )
    numbers = zip(*([int(number) for number in name[1::2]] for name in parts), strict=True)
    varying = [column for column in numbers if len(set(column)) > 1]
    if len(varying) != 1 or len(set(varying[0])) < len(files):
        raise InputError(
            f"{folder}: the names, such as {files[0].name} and {files[-1].name}, do not differ in exactly one number. "
            "Keep one file per slice, of one stack and one channel, in the folder."
        )
    ordered = sorted(varying[0])
    step = int(np.gcd.reduce(np.diff(ordered)))
    if gaps := [before + step for before, after in pairwise(ordered) if after - before > step]:
        raise InputError(
            f"{folder}: slice {', '.join(map(str, gaps[:10]))} is missing. Restore it, or renumber the files."
        )
    return [file for _, file in sorted(zip(varying[0], files, strict=True))]


def open_slices(folder: Path, files: list[Path], open_file: Callable[[Path], Image]) -> Image:
    files = slice_order(folder, files)
    first = open_file(files[0])

    def describe(image: Image) -> str:
        return f"{image.axes} {image.shape} {image.dtype}{' with alpha' * image.alpha}"

    @lru_cache(maxsize=4)
    def opened(z: int) -> Image:
        image = open_file(files[z])
        if image.depth > 1:
            raise InputError(f"{files[z]}: is itself a stack of {image.depth} slices. Give that file, not its folder.")
        if describe(image) != describe(first):
            raise InputError(
                f"{files[z]}: is {describe(image)}, but {files[0].name} is {describe(first)}. "
                "Keep one stack in the folder."
            )
        return image

    for z in range(len(files)):  # Headers only: an odd file stops the run now, not an hour in.
        opened(z)
    level = Level(first.height, first.width, lambda z, rows, columns: opened(z).levels[0].read(0, rows, columns))
    return replace(first, source=str(folder), levels=(level,), depth=len(files), is_stack=True, files=())
