"""The one lazy image type. Nothing downstream of it knows a file format."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from slidefree.errors import InputError, reading
from slidefree.parallel import core_count, map_ahead

Channels = str | int | Sequence[str | int]
RegionReader = Callable[[int, slice, slice], np.ndarray]
RGB_NAMES = ("red", "green", "blue")


@dataclass(frozen=True)
class Level:
    """One resolution. `read(z, rows, columns)` gives (h, w, C) pixels for slices that lie inside it."""

    height: int
    width: int
    read: RegionReader


@dataclass(frozen=True)
class Acquisition:
    """What the microscope recorded beside the pixels. Lengths are in µm."""

    na: float | None = None
    wavelengths: tuple[float | None, ...] = ()  # Of each channel's emission.
    stage: tuple[float, float] | None = None  # (x, y)


@dataclass(frozen=True, kw_only=True)
class Image:
    """A plane or a stack of planes, read on demand in its native dtype. Reads are thread-safe."""

    source: str  # How messages name it.
    levels: tuple[Level, ...]  # Largest first.
    dtype: np.dtype
    channel_names: tuple[str, ...]
    depth: int = 1
    is_stack: bool = False  # It has a Z axis, even if of one slice.
    z_assumed: bool = False  # The file leaves its third axis unnamed, and we took it for Z.
    rgb: bool = False
    alpha: bool = False  # The levels give one more channel, which is 0 where nothing was scanned.
    mpp: float | None = None  # µm per level-0 pixel.
    no_mpp_reason: str = "no pixel size is recorded"
    z_step: float | None = None  # µm between slices.
    origin: tuple[int, int] = (0, 0)  # (x, y) of the scanned area in level-0 pixels; QuPath counts from there.
    files: tuple[Path, ...] = ()
    acquisition: Acquisition = Acquisition()

    @property
    def height(self) -> int:
        return self.levels[0].height

    @property
    def width(self) -> int:
        return self.levels[0].width

    @property
    def channels(self) -> int:
        return len(self.channel_names)

    @property
    def axes(self) -> str:
        """In the notation of OME and tifffile: S holds RGB samples, and C any other channels."""
        return "Z" * self.is_stack + ("YXS" if self.rgb else "CYX" if self.channels > 1 else "YX")

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = {"Z": self.depth, "C": self.channels, "Y": self.height, "X": self.width, "S": self.channels}
        return tuple(sizes[axis] for axis in self.axes)

    def read(
        self, y: int, x: int, height: int, width: int, *, z: int = 0, level: int = 0, fill: float | np.ndarray = 0
    ) -> np.ndarray:
        """(height, width, C) pixels from (y, x) of that level, which must not be written to.

        Pixels outside the image or never scanned take `fill`. A NaN fill gives float32.
        """
        source = self.levels[level]
        rows, columns = slice(max(y, 0), min(y + height, source.height)), slice(max(x, 0), min(x + width, source.width))
        dtype = np.dtype(np.float32) if np.isnan(fill).any() else self.dtype
        if rows.start >= rows.stop or columns.start >= columns.stop:
            return np.full((height, width, self.channels), fill, dtype)
        with reading(self.source):
            pixels = source.read(z, rows, columns)
        pixels = pixels.astype(dtype, copy=False)
        if self.alpha:
            pixels, scanned = pixels[..., :-1], pixels[..., -1:] > 0
            if not scanned.all():
                pixels = np.where(scanned, pixels, np.asarray(fill).astype(dtype))
        if pixels.shape[:2] == (height, width):
            return pixels
        padded = np.full((height, width, self.channels), fill, dtype)
        padded[rows.start - y : rows.stop - y, columns.start - x : columns.stop - x] = pixels
        return padded

    def plane(self, z: int = 0, *, fill: float | np.ndarray = 0) -> np.ndarray:
        """One whole slice, as (Y, X, C)."""
        return self.read(0, 0, self.height, self.width, z=z, fill=fill)

    def volume(self) -> np.ndarray:
        """Everything, as (Z, Y, X, C)."""
        return np.stack([self.plane(z) for z in range(self.depth)])

    def bands(self, rows: int = 256) -> Iterator[np.ndarray]:
        """Everything, as (h, X, C) bands from the top of the first slice to the bottom of the last."""

        def band(place: tuple[int, ...]) -> np.ndarray:
            return self.read(place[1], 0, min(rows, self.height - place[1]), self.width, z=place[0])

        return map_ahead(band, product(range(self.depth), range(0, self.height, rows)), workers=min(core_count(), 4))

    def level_for(self, downsample: float) -> int:
        """The coarsest level that still has the detail of `downsample` level-0 pixels per pixel."""
        fine_enough = [i for i, level in enumerate(self.levels) if self.width / level.width <= downsample * 1.01]
        return max(fine_enough, default=0)

    def require_mpp(self, flag: str = "--mpp") -> float:
        if self.mpp is None:
            raise InputError(
                f"{self.source}: {self.no_mpp_reason}, and the result depends on it. "
                f"Give it in µm per pixel, for example {flag} 0.25."
            )
        return self.mpp

    def require_z_step(self) -> float:
        if self.z_step is None:
            raise InputError(
                f"{self.source}: no distance between slices is recorded, and the result depends on it. "
                "Give it in µm, for example --z-step 0.5."
            )
        return self.z_step

    def with_reader(self, read: Callable[[Level, int, slice, slice], np.ndarray]) -> "Image":
        """The same pyramid, with each level read through `read(level, z, rows, columns)`."""
        return replace(self, levels=tuple(replace(level, read=partial(read, level)) for level in self.levels))

    def map(self, function: Callable[[np.ndarray], np.ndarray], *, fill: float | np.ndarray = 0) -> "Image":
        """A float32 view through a function of single pixels. Unscanned pixels reach it as `fill`."""

        def read(level: Level, z: int, rows: slice, columns: slice) -> np.ndarray:
            size = rows.stop - rows.start, columns.stop - columns.start
            return function(self.read(rows.start, columns.start, *size, z=z, level=self.levels.index(level), fill=fill))

        return replace(self.with_reader(read), dtype=np.dtype(np.float32), alpha=False)

    def select_slice(self, z: int | None) -> "Image":
        """One slice as a 2D image. `z` may be left out only if there is no choice."""
        if z is None and self.depth > 1:
            hint = " If they are channels, add --axes CYX." if self.z_assumed else ""
            raise InputError(
                f"{self.source}: has {self.depth} slices. Choose one with --z 0 to {self.depth - 1}.{hint}"
            )
        if not 0 <= (z or 0) < self.depth:
            raise InputError(f"{self.source}: has no slice {z}. Give --z from 0 to {self.depth - 1}.")
        view = self.with_reader(lambda level, _, rows, columns: level.read(z or 0, rows, columns))
        return replace(view, depth=1, is_stack=False, z_assumed=False, z_step=None)

    def select_channels(self, wanted: Channels | None) -> "Image":
        """Channels by name or by index from 0, as a list or as comma-separated text."""
        if wanted is None:
            return self
        items = wanted.split(",") if isinstance(wanted, str) else [wanted] if isinstance(wanted, int) else wanted
        chosen = [self._channel_index(str(item).strip()) for item in items or [""]]
        if chosen == list(range(self.channels)):
            return self
        picks = chosen + [self.channels] * self.alpha
        view = self.with_reader(lambda level, z, rows, columns: level.read(z, rows, columns)[..., picks])
        wavelengths = tuple(self.acquisition.wavelengths[i] for i in chosen if self.acquisition.wavelengths)
        view = replace(view, acquisition=replace(self.acquisition, wavelengths=wavelengths))
        return replace(view, channel_names=tuple(self.channel_names[i] for i in chosen), rgb=False)

    def _channel_index(self, item: str) -> int:
        named = [i for i, name in enumerate(self.channel_names) if name.casefold() == item.casefold()]
        if item.isdecimal() and int(item) < self.channels:
            return int(item)
        if len(named) == 1:
            return named[0]
        raise InputError(
            f"{self.source}: {'several channels are' if named else 'no channel is'} called {item!r}. "
            f"Give --channels from: {self.channel_listing()}."
        )

    def channel_listing(self) -> str:
        return ", ".join(f"{i} ({name})" for i, name in enumerate(self.channel_names))

    def sample_boxes(self, side: int, count: int) -> list[tuple[int, int, int, int, int]]:
        """Up to `count` boxes (z, y, x, height, width) of at most `side` pixels, spread over the whole image."""
        rows, columns = math.ceil(self.height / side), math.ceil(self.width / side)
        cells = self.depth * rows * columns
        # A seeded draw, as an even stride could fall on the same column of every row.
        chosen = np.sort(np.random.default_rng(0).choice(cells, min(count, cells), replace=False))
        corners = np.column_stack(np.unravel_index(chosen, (self.depth, rows, columns))) * (1, side, side)
        return [(z, y, x, min(side, self.height - y), min(side, self.width - x)) for z, y, x in corners.tolist()]
