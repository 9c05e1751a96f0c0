"""Where a stain guesses: how far its haematoxylin changes when each tile is turned by half a circle."""

from collections.abc import Iterator

import cv2
import numpy as np

from slidefree.imaging import Image
from slidefree.imaging.nuclei.signal import haematoxylin
from slidefree.inference.stainer import Stainer

# In optical density: the difference that maps to 255, and a faint nucleus. In a darker one it changes less.
FULL_DOUBT, FAINT = 0.15, 0.5
BLUR_UM = 0.75


def doubt_bands(stainer: Stainer, view: Image, stained: Image | None, height: int, width: int) -> Iterator[np.ndarray]:
    """(h, X, 1) uint8 bands on the grid of `stained`. A process that only helps has none, and gives none."""
    network, done = stainer.network(view), 0
    bands = stainer.bands(
        view, height, width, network=lambda tiles: network(tiles.flip(2, 3)).flip(2, 3), description="Doubt"
    )
    for band in bands:
        if stained is not None:
            z, y = divmod(done, height)
            first, second = (
                haematoxylin(x / np.float32(255)) for x in (stained.read(y, 0, *band.shape[:2], z=z), band)
            )
            gap, level = (
                cv2.GaussianBlur(x, None, BLUR_UM / (stained.mpp or 0.5)) for x in (np.abs(first - second), first)
            )
            doubt = gap / FULL_DOUBT * (FAINT / level.clip(FAINT)) ** 2
            yield np.rint(255 * doubt.clip(0, 1)).astype(np.uint8)[..., None]
            done += len(band)
