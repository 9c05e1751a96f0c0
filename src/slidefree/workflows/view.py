"""`slidefree view`."""

import os
from pathlib import Path

from slidefree.imaging import ImageSource, open_image
from slidefree.imaging.image import Channels
from slidefree.imaging.readers import stated_axes
from slidefree.reports.viewer import check_page, write_viewer


def view(
    input: ImageSource,
    stained: ImageSource,
    *,
    out: str | os.PathLike[str],
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
    axes: str | None = None,
) -> Path:
    """Write one HTML page with a depth slider, side views, and a swipe between an input and its stain.

    `evaluate_nuclei(..., viewer=...)` writes the same page with the nuclei outlined.
    """
    check_page(Path(out))
    left, right = (
        open_image(source, mpp=mpp, z_step=z_step, axes=stated_axes(source, axes), override=False)
        for source in (input, stained)
    )
    write_viewer(Path(out), left.select_channels(channels), right)
    return Path(out)
