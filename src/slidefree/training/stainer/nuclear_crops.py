"""Crops of pairs that make the most of few nuclei."""

from functools import cached_property

import cv2
import numpy as np

from slidefree.imaging.nuclei.classical import LEAST_HAEMATOXYLIN
from slidefree.imaging.nuclei.signal import haematoxylin
from slidefree.training.stainer.domains import Domain
from slidefree.training.stainer.pairs import TARGET_CHANNELS

TRIES, LEAST_NUCLEAR_SHARE = 6, 0.03
USUAL_SHARE, MAX_EMPHASIS = 0.15, 6  # Of nuclei in tissue. Where they are rarer, they count for more.
VARIATION = 0.15, 0.15, 0.25  # Of the logs of the zoom, the stretch and the contrast.


def _nuclei(pairs: np.ndarray) -> np.ndarray:
    return haematoxylin(pairs[..., -TARGET_CHANNELS:-2]) > LEAST_HAEMATOXYLIN


class NearNuclei(Domain):
    """Where nuclei are sparse, most crops would hold none, and a blank stain would be nearly right."""

    def crop(self, size: int, draws: np.ndarray) -> np.ndarray:
        for place in (draws, *np.random.default_rng(draws.view(np.uint64)).random((TRIES - 1, 3))):
            crop = super().crop(size, place)
            if _nuclei(crop).mean() > LEAST_NUCLEAR_SHARE:
                break
        return crop


class Varied(NearNuclei):
    """Turned by any angle, zoomed and changed in contrast, or a few dozen nuclei are learnt by heart."""

    @cached_property
    def emphasis(self) -> float:
        share = _nuclei(Domain(self.stacks, self.views).sample(16, 1024)).mean()
        return float(USUAL_SHARE / np.clip(share, USUAL_SHARE / MAX_EMPHASIS, USUAL_SHARE))

    def crop(self, size: int, draws: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng([0, *draws.view(np.uint64)])
        zoom, stretch, gain = np.exp(rng.normal(0, VARIATION))
        crop, centre = super().crop(size, draws), ((size - 1) / 2,) * 2
        turn = cv2.getRotationMatrix2D(centre, rng.uniform(0, 90), zoom)
        turn[0] = stretch * turn[0] + (0, 0, (1 - stretch) * centre[0])
        crop = np.dstack(
            [cv2.warpAffine(c, turn, (size, size), borderMode=cv2.BORDER_REFLECT) for c in cv2.split(crop)]
        )
        inputs = crop[..., :-TARGET_CHANNELS]
        inputs += (gain - 1) * (inputs - inputs.mean())
        crop[_nuclei(crop), -2:] *= self.emphasis
        return crop
