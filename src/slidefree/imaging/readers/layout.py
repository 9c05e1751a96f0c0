"""From the axes that a file stores to slices, rows, columns and channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slidefree.errors import InputError
from slidefree.imaging.image import RGB_NAMES, Image, Level

UNNAMED = "Q"
MAX_SIDE, MAX_DEPTH, MAX_CHANNELS = 1_000_000, 100_000, 256
MAX_VALUES = 1 << 42  # In all. A large scan has a hundredth of it.
MAX_DECODED_BYTES = 4 << 30  # For one piece that its format can only decode whole.


def check_decoded_size(source: object, shape: Sequence[int], itemsize: int) -> None:
    if (size := math.prod(shape) * itemsize) > MAX_DECODED_BYTES:
        raise InputError(
            f"{source}: is stored in pieces of {size / 2**30:.1f} GiB, over the limit of "
            f"{MAX_DECODED_BYTES >> 30} GiB. Save it as a tiled OME-TIFF."
        )


@dataclass(frozen=True)
class Layout:
    """Stored axes, each one of Z, C, S, Y and X, or `_` for an axis of length one that means nothing."""

    axes: str
    shape: tuple[int, ...]
    z_assumed: bool

    def size(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def index(self, z: int, rows: slice, columns: slice) -> tuple[int | slice, ...]:
        picks: dict[str, int | slice] = {"Z": z, "Y": rows, "X": columns, "_": 0}
        return tuple(picks.get(axis, slice(None)) for axis in self.axes)

    def level(self, array: Any) -> Level:
        """A level over anything that is sliced like a NumPy array with these axes."""
        kept = [axis for axis in self.axes if axis not in "Z_"]
        order = [kept.index(axis) for axis in "YXCS" if axis in kept]

        def read(z: int, rows: slice, columns: slice) -> np.ndarray:
            pixels = np.asarray(array[self.index(z, rows, columns)]).transpose(order)
            return pixels.reshape(*pixels.shape[:2], -1)

        return Level(array.shape[self.axes.index("Y")], array.shape[self.axes.index("X")], read)

    def image(
        self,
        source: object,
        levels: Sequence[Level],
        dtype: np.dtype,
        *,
        names: Sequence[str | None] = (),
        colour: bool = True,
        alpha: bool | None = None,
    ) -> Image:
        """Describe the levels. Three or four samples are RGB or RGBA, unless `colour` and `alpha` say otherwise."""
        if dtype.kind not in "buif":
            raise InputError(f"{source}: holds {dtype} values. Save it with integer or floating-point pixels.")
        samples = self.size("S") if self.size("C") == 1 else 0
        alpha = samples == 4 if alpha is None else alpha and samples > 1
        count = self.size("C") * self.size("S") - alpha
        rgb = colour and samples > 0 and count == 3
        given = names if len(names) == count else [None] * count
        return Image(
            source=str(source),
            levels=tuple(levels),
            dtype=np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("="),
            channel_names=RGB_NAMES if rgb else tuple(name or f"channel {i}" for i, name in enumerate(given)),
            depth=self.size("Z"),
            is_stack="Z" in self.axes,
            z_assumed=self.z_assumed,
            rgb=rgb,
            alpha=alpha,
        )


def resolve_layout(source: object, stored: str, shape: Sequence[int], given: str | None) -> Layout:
    """Settle what each stored axis means, from the file's labels or the user's. Stop where neither tells."""
    shape = tuple(int(size) for size in shape)
    axes = "".join(axis if axis in "ZCSYXT" else UNNAMED for axis in stored)
    if given is not None:
        axes = _relabel(source, axes, shape, given.strip().upper())
    axes = "".join("_" if size == 1 and axis in "CSTQ" else axis for axis, size in zip(axes, shape, strict=True))
    z_assumed = axes.count(UNNAMED) == 1 and "Z" not in axes
    if z_assumed:
        axes = axes.replace(UNNAMED, "Z")
    if "T" in axes:
        hint = "" if "Z" in axes else f" If they are slices, add --axes {axes.replace('_', '').replace('T', 'Z')}."
        raise InputError(f"{source}: is a series of {shape[axes.index('T')]} time points. Export one.{hint}")
    if UNNAMED in axes or not {"Y", "X"} <= set(axes):
        raise InputError(
            f"{source}: does not tell what the axes of its shape {shape} are. Name them with --axes, from Z (slices), "
            "C (channels), Y, X and S (RGB samples), or save one position per file."
        )
    layout = Layout(axes, shape, z_assumed)
    sizes = layout.size("Y"), layout.size("X"), layout.size("Z"), layout.size("C") * layout.size("S")
    limits = MAX_SIDE, MAX_SIDE, MAX_DEPTH, MAX_CHANNELS
    for what, size, limit in zip(("rows", "columns", "slices", "channels"), sizes, limits, strict=True):
        if not 0 < size <= limit:
            raise InputError(f"{source}: has {size} {what}, outside 1 to {limit:,}. Check --axes, or export a part.")
    if math.prod(sizes) > MAX_VALUES:
        raise InputError(
            f"{source}: has {math.prod(sizes):.1e} values, over the limit of {MAX_VALUES:.1e}. Export a part."
        )
    return layout


def _relabel(source: object, axes: str, shape: tuple[int, ...], given: str) -> str:
    """The user's labels, which may leave out the axes of length one."""
    real = [i for i, size in enumerate(shape) if len(given) == len(shape) or size > 1 or axes[i] in "YX"]
    if len(given) != len(real) or len(set(given)) < len(given) or not set("YX") <= set(given) <= set("TZCYXS"):
        raise InputError(
            f"{source}: --axes {given} does not fit its shape {tuple(shape[i] for i in real)}. "
            "Give one letter per axis, from Z (slices), C (channels), Y, X and S (RGB samples)."
        )
    labels = dict(zip(real, given, strict=True))
    return "".join(labels.get(i, "_") for i in range(len(shape)))
