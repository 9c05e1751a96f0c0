"""From raw phase slices to the generator's input."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import BaseImageProcessor, BatchFeature

from .intensity import SavesIntensityModule, apply_window, as_array, ordinary_values

MAX_SAMPLE = 1 << 22  # Pixels from which a percentile is taken.
CLEAR_SKEW = 0.2  # Below it, a stack does not show which way it runs.

# The authors' notebooks, which their checkpoints were trained with. The defaults follow their paper.
NOTEBOOK_RECIPE: dict[str, Any] = {"background": "divide", "background_sigma": 50.0, "median": True, "per_slice": True}


class BitStainerImageProcessor(SavesIntensityModule, BaseImageProcessor):
    """Removes the background of each slice, scales to [0, 1] and stacks (x, 1 - x, x).

    The inverted copy is there because a nucleus is bright on one side of focus and dark on the other.

    Args:
        background: "subtract" or "divide" by a Gaussian blur of the slice, or "none".
        background_sigma: Of that blur, in pixels at the model's pixel size.
        median: Whether a 3 x 3 median filter follows.
        percentiles: The values that become 0 and 1.
        per_slice: Take them from each slice and truncate to 8 bits, in place of one float window per volume.
        context_offsets: Where, in µm from a slice, the neighbours lie that the model also sees.
        focus_sign: That of `focus_skew` in the training stacks, or 0 if their contrast does not flip through focus.
        usual: The range of a few traits over the training volumes.
    """

    def __init__(
        self,
        background: str = "subtract",
        background_sigma: float = 30.0,
        median: bool = False,
        percentiles: Sequence[float] = (1.0, 99.9),
        per_slice: bool = False,
        context_offsets: Sequence[float] = (),
        focus_sign: int = 0,
        usual: Mapping[str, Sequence[float]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if background not in ("subtract", "divide", "none"):
            raise ValueError(f"background is {background!r}; choose 'subtract', 'divide' or 'none'.")
        self.background, self.background_sigma, self.median = background, background_sigma, median
        self.percentiles, self.per_slice = list(percentiles), per_slice
        self.context_offsets, self.focus_sign, self.usual = list(context_offsets), focus_sign, usual

    @property
    def flattening(self) -> tuple[Any, ...]:
        """The settings that decide a single slice."""
        return self.background, self.background_sigma, self.median, self.percentiles, self.per_slice

    @property
    def margin(self) -> int:
        """Pixels of context on each side that make `flatten` on a part equal to `flatten` on the whole slice."""
        return (0 if self.background == "none" else round(4 * self.background_sigma)) + self.median

    def measure_ceiling(self, parts: Iterable[np.ndarray]) -> float:
        """The raw value above which a pixel is hot or saturated, standing clear of all others in the volume."""
        values = ordinary_values(_sample(parts))
        low, high = np.percentile(values, self.percentiles)
        return float(values.max() + (high - low) / 4) if high > low else np.inf

    def mark_saturated(self, pixels: np.ndarray, ceiling: float) -> np.ndarray:
        """Float32, with infinity above the ceiling: such pixels stay white, and move no background or window."""
        return np.where(pixels > ceiling, np.float32(np.inf), pixels.astype(np.float32, copy=False))

    def flatten(self, plane: np.ndarray, device: torch.device | None = None) -> np.ndarray:
        """A (Y, X) float32 slice without its background. NaN pixels take the background's value."""
        x = torch.tensor(plane, device=device)
        if self.background != "none":
            background = _local_mean(x, self.background_sigma)
            x = torch.where(x.isnan(), background, x)
            x = x - background if self.background == "subtract" else x / (background + 1e-8)
        return (_median3(x) if self.median else x).cpu().numpy()

    def measure_window(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        """The two flattened values that map to 0 and 1. Flat parts, such as blank slices, have no say."""
        values = _sample(part for part in parts if not (part == part.flat[0]).all())
        values = values[np.isfinite(values)]
        return np.percentile(values, self.percentiles) if values.size else np.zeros(2)

    def scale(self, flat: np.ndarray, window: np.ndarray) -> np.ndarray:
        scaled = apply_window(flat, window)
        return np.floor(scaled * 255) / 255 if self.per_slice else scaled

    def stack(self, scaled: Tensor) -> Tensor:
        """(N, Y, X) in [0, 1] to (N, 3, Y, X)."""
        return torch.stack([scaled, 1 - scaled, scaled], 1)

    def neighbours(self, read: Callable[[int], np.ndarray], z: int, depth: int, z_step: float) -> list[np.ndarray]:
        """The planes at the offsets from slice `z`: interpolated between slices, and the outermost beyond them."""
        planes = []
        for offset in self.context_offsets:
            place = round(min(max(z + offset / z_step, 0), depth - 1), 3)
            below, share = math.floor(place), place % 1
            planes.append((1 - share) * read(below) + share * read(below + 1) if share else read(below))
        return planes

    def focus_skew(self, context: np.ndarray) -> float:
        """The skewness of the change through focus, from (..., K) neighbours.

        Nuclei are few and denser than what surrounds them, so its sign tells which way a phase stack runs.
        """
        change = context[..., -1].astype(np.float64) - context[..., 0]
        return float(np.mean((change - change.mean()) ** 3) / max(change.std(), 1e-6) ** 3)

    def runs_backwards(self, skew: float) -> bool:
        return skew * self.focus_sign < -CLEAR_SKEW

    def _context(self, volume: np.ndarray, z_step: float | None) -> np.ndarray:
        if z_step is None or not z_step > 0:
            raise ValueError("This model looks at neighbouring slices. Give their distance in µm as z_step.")

        def around(z: int, step: float) -> np.ndarray:
            return np.stack(self.neighbours(volume.__getitem__, z, len(volume), step))

        backwards = self.runs_backwards(self.focus_skew(np.moveaxis(around(len(volume) // 2, z_step), 0, -1)))
        return np.stack([around(z, -z_step if backwards else z_step) for z in range(len(volume))])

    def preprocess(
        self, images: Any, *, window: Any = None, z_step: float | None = None, return_tensors: str | None = "pt"
    ) -> BatchFeature:
        """Prepare a (Y, X) slice, or a (Z, Y, X) array or list of the slices of one volume, at the model's pixel size.

        Args:
            window: The flattened values that map to 0 and 1. By default they are measured on the slices given.
            z_step: The distance between the slices in µm, for a model that takes `context_values`.
        """
        slices = [as_array(image) for image in images] if isinstance(images, list | tuple) else as_array(images)
        volume = np.asarray(slices)
        if volume.ndim > 2 and volume.shape[-1] in (1, 3) and (volume == volume[..., :1]).all():
            volume = volume[..., 0]  # Grey that was saved as RGB.
        if volume.ndim not in (2, 3) or volume.shape[-1] <= 4:
            raise ValueError(f"The input has shape {volume.shape}; give one channel, as (Y, X) or (Z, Y, X).")
        volume = volume.reshape(-1, *volume.shape[-2:])
        ceiling = self.measure_ceiling(volume)
        flat = [self.flatten(self.mark_saturated(plane, ceiling)) for plane in volume]
        if window is None and not self.per_slice:
            window = self.measure_window(flat)
        scaled = [self.scale(plane, self.measure_window([plane]) if window is None else window) for plane in flat]
        pixel_values = self.stack(torch.from_numpy(np.stack(scaled)))
        deep = self.context_offsets and len(scaled) > 1
        context = {"context_values": self._context(np.stack(scaled), z_step)} if deep else {}
        return BatchFeature({"pixel_values": pixel_values.numpy()} | context, tensor_type=return_tensors)


def _sample(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The parts' values, thinned evenly as they arrive so that the memory needed stays the same."""
    kept, stride = np.zeros(0, np.float32), 1
    for part in parts:
        kept = np.concatenate([kept, part.ravel()[::stride]], dtype=np.float32)
        while len(kept) > MAX_SAMPLE:
            kept, stride = kept[::3], stride * 3  # Thirds do not fall in step with a camera's even and odd columns.
    return kept


def _local_mean(x: Tensor, sigma: float) -> Tensor:
    """A Gaussian blur that leaves out the pixels that are not finite."""
    known = x.isfinite()
    if known.all():
        centre = x[::8, ::8].median()  # Keeps the digits that a camera's offset would cost, and a flat slice flat.
        return _gaussian(x - centre, sigma) + centre
    centre = x[known].median().nan_to_num()
    return _gaussian(torch.where(known, x - centre, 0), sigma) / _gaussian(known.float(), sigma).clamp(1e-3) + centre


def _gaussian(x: Tensor, sigma: float) -> Tensor:
    """As OpenCV's: radius 4 sigma, and borders mirrored without repeating the edge. By FFT, as the kernel is wide."""
    radius = round(4 * sigma)
    kernel = torch.exp(-0.5 * (torch.arange(-radius, radius + 1, device=x.device) / sigma) ** 2)
    for _ in range(2):
        length = x.shape[1]
        mirrored = torch.from_numpy(np.pad(np.arange(length), radius, mode="reflect")).to(x.device)
        size = -(-len(mirrored) // 256) * 256
        spectrum = torch.fft.rfft(x.index_select(1, mirrored), size) * torch.fft.rfft(kernel / kernel.sum(), size)
        x = torch.fft.irfft(spectrum, size)[:, 2 * radius : 2 * radius + length].T.contiguous()
    return x


def _median3(x: Tensor) -> Tensor:
    """The 3 x 3 median with repeated borders: sort each column of three, then combine three columns."""

    def ordered(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = torch.minimum(a, b), torch.maximum(a, b)
        return torch.minimum(low, c), torch.maximum(low, torch.minimum(high, c)), torch.maximum(high, c)

    padded = torch.nn.functional.pad(x[None], (1, 1, 1, 1), mode="replicate")[0]
    lows, middles, highs = (
        ordered(part[:, :-2], part[:, 1:-1], part[:, 2:]) for part in ordered(padded[:-2], padded[1:-1], padded[2:])
    )
    return ordered(lows[2], middles[1], highs[0])[1]


BitStainerImageProcessor.register_for_auto_class()
