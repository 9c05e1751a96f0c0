"""Whether a volume resembles those that a stainer was trained on."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from scipy import ndimage

from slidefree.imaging import Image

# How far beyond the training volumes' range each may lie. The first two are logs of ratios of variance.
MARGINS = {"fine detail": 0.9, "coarse detail": 0.7, "brightness": 0.2}


def _traits(view: Image) -> dict[str, float]:
    """Variances are added up over the boxes, so that empty ones have no say."""
    bands, levels = np.full(4, 1e-9), []
    for z, y, x, height, width in view.sample_boxes(128, 24):
        box = view.read(y, x, height, width, z=z)[..., 0].astype(np.float32)
        blurs = [box, *(ndimage.gaussian_filter(box, sigma) for sigma in (1, 2, 4, 8))]
        bands += [(finer - coarser).var() for finer, coarser in pairwise(blurs)]
        levels.append(np.median(box))
    values = np.log(bands[0] / bands[2]), np.log(bands[3] / bands[1]), np.median(levels)
    return {name: round(float(value), 3) for name, value in zip(MARGINS, values, strict=True)}


def usual_ranges(views: Iterable[Image]) -> dict[str, list[float]]:
    traits = [_traits(view) for view in views]
    return {name: [bound(each[name] for each in traits) for bound in (min, max)] for name in MARGINS}


def differences(view: Image, usual: Mapping[str, Sequence[float]] | None) -> list[str]:
    """In words, such as "more fine detail". A model that records no ranges finds none."""
    found = []
    for name, value in _traits(view).items() if usual else ():
        low, high = (usual or {})[name]
        if not low - MARGINS[name] <= value <= high + MARGINS[name]:
            found.append(f"{'more' if value > high else 'less'} {name}")
    return found
