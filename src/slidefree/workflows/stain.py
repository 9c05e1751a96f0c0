"""`slidefree stain`."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.imaging import Image, ImageSource, open_image
from slidefree.imaging.image import Channels
from slidefree.imaging.write import Grid, collect_bands, needs_writing, write_bands
from slidefree.inference.loading import ModelSource
from slidefree.inference.stainer import Stainer
from slidefree.inference.team import team_for
from slidefree.parallel import consume_behind
from slidefree.progress import note
from slidefree.provenance import make_record


def doubt_path(out: Path) -> Path:
    """X.ome.tif has its doubt in X.doubt.ome.tif."""
    return out.with_name(f"{out.stem.removesuffix('.ome')}.doubt.ome{out.suffix}")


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
    doubt: bool = False,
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
        doubt: Also map where the stain guesses, from 0 to 255, into `X.doubt.ome.tif`. It takes as long again.
        viewer: An HTML page to write too, on which to swipe between the input and the stain, and see the doubt.

    Returns:
        (Z, Y, X, 3) uint8, or (Y, X, 3) for a 2D input, and with `doubt` the map too. With `out`, only its path.
    """
    with (team := team_for(out)).together():
        image = open_image(volume, mpp=mpp, z_step=z_step, axes=axes).select_channels(channels)
        stainer, grid = Stainer(model, precision=precision, team=team), Grid.of(image, as_rgb=True)
        settings = {"mpp": image.mpp, "z_step": image.z_step, "channels": channels, "axes": axes}
        request = make_record(
            "stain", inputs=image.files, model_sha256=stainer.sha256, precision=stainer.precision, **settings
        )
        paths = [] if out is None else [Path(out), *[doubt_path(Path(out))] * (doubt or viewer is not None)]
        needed = team.decide(lambda: [path for path in paths if needs_writing(path, request, image.files)])
        if viewer is not None:
            from slidefree.reports.viewer import check_page, write_viewer  # Late, as a plain stain needs no OpenCV.

            check_page(Path(viewer))
        prepared = cache(lambda: stainer.view(image))

        def deliver(number: int, grid: Grid, bands: Callable[[Image], Iterator[np.ndarray]]) -> Any:
            if out is None:
                return collect_bands(grid, bands(prepared()[0]))
            if (path := paths[number]) in needed:
                record = request | {"results": prepared()[1]}
                write = partial(write_bands, path, grid, record=record)
                team.write(partial(consume_behind, write), bands(prepared()[0]))
            elif team.writes:
                note(f"{path}: already done.")
            return path

        def opened(result: Any, last_axes: str) -> Image:
            stated = None if out else "Z" * image.is_stack + last_axes
            return open_image(result, axes=stated, mpp=image.mpp, z_step=image.z_step)

        result = deliver(0, grid, lambda view: stainer.bands(view, image.height, image.width))
        if not doubt and viewer is None:
            return result
        from slidefree.inference.doubt import doubt_bands

        stained = opened(result, "YXS") if team.writes else None
        grey = replace(grid, channel_names=("doubt",), rgb=False)
        doubted = deliver(1, grey, lambda view: doubt_bands(stainer, view, stained, image.height, image.width))
        if viewer is not None and stained is not None:
            write_viewer(Path(viewer), image, stained, doubt=opened(doubted, "YX"))
        return (result, doubted) if doubt and out is None else result
