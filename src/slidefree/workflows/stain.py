"""`slidefree stain`."""

import os
from pathlib import Path
from typing import Any

from slidefree.imaging import ImageSource, open_image
from slidefree.imaging.image import Channels
from slidefree.imaging.write import Grid, collect_bands, needs_writing, write_bands
from slidefree.inference.loading import ModelSource
from slidefree.inference.stainer import Stainer
from slidefree.progress import note
from slidefree.provenance import make_record
from slidefree.reports.viewer import check_page, write_viewer


def stain(
    volume: ImageSource,
    *,
    model: ModelSource,
    out: str | os.PathLike[str] | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
    axes: str | None = None,
    precision: str = "auto",
    viewer: str | os.PathLike[str] | None = None,
) -> Any:
    """Stain a slide-free image or volume as virtual H&E, on the input's grid.

    Args:
        volume: A path, or a (Z, Y, X) or (Y, X) array of raw values.
        model: A model folder, a Hub name or a loaded model.
        out: `X.ome.tif` or `X.ome.zarr`, to stream the result to.
        mpp: Pixel size in µm, in place of the file's.
        z_step: Distance between slices in µm, in place of the file's.
        channels: The channel to stain, by index or name.
        axes: What the stored axes are, where the file does not say.
        viewer: An HTML page to write too, on which to swipe between the input and the stain.

    Returns:
        (Z, Y, X, 3) uint8, or (Y, X, 3) for a 2D input. With `out`, its path.
    """
    image = open_image(volume, mpp=mpp, z_step=z_step, axes=axes).select_channels(channels)
    stainer, grid = Stainer(model, precision=precision), Grid.of(image, as_rgb=True)
    settings = {"mpp": image.mpp, "z_step": image.z_step, "channels": channels, "axes": axes}
    request = make_record(
        "stain", inputs=image.files, model_sha256=stainer.sha256, precision=stainer.precision, **settings
    )
    if viewer is not None:
        check_page(Path(viewer))
    result: Any = out and Path(out)
    if out is not None and not needs_writing(Path(out), request, image.files):
        note(f"{out}: already done.")
    else:
        view, window = stainer.view(image)
        bands = stainer.bands(view, image.height, image.width)
        if out is None:
            result = collect_bands(grid, bands)
        else:
            write_bands(Path(out), grid, bands, request | {"results": {"window": window}})
    if viewer is not None:
        write_viewer(Path(viewer), image, open_image(result, axes=None if out else "Z" * image.is_stack + "YXS"))
    return result
