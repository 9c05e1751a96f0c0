"""`slidefree reconstruct`, `deconvolve` and `colorize`. Each returns an array or, with `out`, that path."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.errors import InputError, check_positive
from slidefree.imaging import Image, ImageSource, open_image
from slidefree.imaging.colorize import colorized, nuclear_first, side_by_side
from slidefree.imaging.deconvolution import deconvolve_block, measured_psf, plan_blocks
from slidefree.imaging.image import Channels
from slidefree.imaging.optics import TISSUE_INDEX, channel_psfs
from slidefree.imaging.scratch import scratch_array
from slidefree.imaging.sim.frames import POSITIONS, find_fields, stage_positions
from slidefree.imaging.sim.reconstruction import measured_shading, reconstructed
from slidefree.imaging.write import Grid, collect_bands, needs_writing, write_image
from slidefree.progress import note, progress
from slidefree.provenance import Record, make_record

Out = str | os.PathLike[str] | None


def _done(out: Out, request: Record, inputs: Sequence[Path]) -> bool:
    if out is None or needs_writing(Path(out), request, inputs):
        return False
    note(f"{out}: already done.")
    return True


def _deliver(image: Image, out: Out, request: Record, **results: Any) -> Any:
    if out is None:
        return collect_bands(Grid.of(image), image.bands())
    write_image(Path(out), image, request | {"results": results}, description="Writing")
    return Path(out)


def reconstruct(
    frames: ImageSource,
    *,
    out: Out = None,
    positions: str | os.PathLike[str] | None = None,
    flat: str | os.PathLike[str] | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    axes: str | None = None,
) -> Any:
    """Section raw three-phase SIM frames, and join the fields into one flat-fielded mosaic, (Y, X) or (Y, X, C).

    Args:
        frames: A stack with three frames per field, or a folder with a file per field or per frame.
        positions: A table of stage positions: `x_um`, `y_um` and optionally `file`. By default the folder's
            `positions.csv`, or the files' OME metadata.
        flat: An image of an evenly glowing slide. By default the shading is estimated from the fields' overlaps.
    """
    check_positive(mpp=mpp, z_step=z_step)
    source = Path(frames) if isinstance(frames, str | os.PathLike) else frames
    fields = [replace(field, image=open_image(field.image, mpp=mpp)) for field in find_fields(source, axes)]
    frame, table = fields[0].image, None if positions is None else Path(positions)
    if table is None and isinstance(source, Path) and (source / POSITIONS).is_file():
        table = source / POSITIONS
    stage = stage_positions(fields, table)
    stage_px = stage / frame.require_mpp() if len(fields) > 1 else stage
    shading = None if flat is None else measured_shading(open_image(flat), frame)
    inputs = [source, *(Path(path) for path in (table, flat) if path)] if isinstance(source, Path) else []
    request = make_record("reconstruct", inputs=inputs, mpp=frame.mpp, axes=axes)
    if _done(out, request, inputs):
        return Path(out or "")
    with reconstructed(fields, stage_px, shading) as (mosaic, corners):
        return _deliver(mosaic, out, request, corners=corners.tolist())


def deconvolve(
    volume: ImageSource,
    *,
    out: Out = None,
    na: float | None = None,
    wavelength: float | str | Sequence[float] | None = None,
    psf: ImageSource | None = None,
    iterations: int = 20,
    offset: float = 0.0,
    index: float = TISSUE_INDEX,
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
    axes: str | None = None,
) -> Any:
    """Sharpen a widefield fluorescence volume by 3D Richardson-Lucy, in float32, (Z, Y, X) or (Z, Y, X, C).

    Args:
        na: The objective's numerical aperture. By default the one in the file's OME metadata.
        wavelength: Of the emission, in µm or nm; one for all channels, or one each. By default the file's.
        psf: A stack of one bead on the volume's voxel grid, in place of a PSF computed from `na` and `wavelength`.
        iterations: More sharpen more, and amplify noise.
        offset: The camera's dark level, which is subtracted first.
        index: The refractive index of the tissue.
    """
    check_positive(na=na, iterations=iterations, index=index)
    image = open_image(volume, mpp=mpp, z_step=z_step, axes=axes).select_channels(channels)
    inputs = list(image.files)
    if psf is None:
        psfs = channel_psfs(image, na=na, wavelength=wavelength, index=index)
    else:
        beads = open_image(psf, axes=axes)
        for ours, theirs in ((image.mpp, beads.mpp), (image.z_step, beads.z_step)):
            if beads.channels not in (1, image.channels) or (ours and theirs and abs(ours / theirs - 1) > 0.02):
                raise InputError(
                    f"{beads.source}: differs from the volume in voxel size or channels. Image the bead alike."
                )
        psfs = [measured_psf(beads.volume()[..., c % beads.channels], beads.source) for c in range(image.channels)]
        inputs = [*inputs, *beads.files] if inputs and beads.files else []
    settings: dict[str, Any] = {
        "na": na,
        "wavelength": wavelength,
        "iterations": iterations,
        "offset": offset,
        "index": index,
    }
    settings |= {"mpp": image.mpp, "z_step": image.z_step, "channels": channels, "axes": axes}
    request = make_record("deconvolve", inputs=inputs, **settings)
    if _done(out, request, inputs):
        return Path(out or "")

    blocks = plan_blocks(image, np.max([kernel.shape for kernel in psfs], axis=0).tolist())
    with scratch_array((image.depth, image.channels, image.height, image.width), (1, 1, 256, 256)) as sharp:
        with progress("Deconvolving", len(blocks) * image.channels, "block") as advance:
            for read, keep in blocks:
                for c, block in enumerate(
                    deconvolve_block(image, psfs, read, keep, iterations=iterations, offset=offset)
                ):
                    sharp[keep[0], c, keep[1], keep[2]] = block
                    advance(1)
        levels = open_image(sharp, axes="ZCYX").levels
        return _deliver(replace(image, levels=levels, dtype=sharp.dtype, alpha=False, rgb=False), out, request)


def colorize(
    image: ImageSource,
    *,
    out: Out = None,
    channels: Channels | None = None,
    cytoplasm: ImageSource | None = None,
    haematoxylin: float = 1.0,
    eosin: float = 1.0,
    mpp: float | None = None,
    z_step: float | None = None,
    axes: str | None = None,
) -> Any:
    """Show a nuclear and a cytoplasm channel in the colours of H&E, as (Y, X, 3) or (Z, Y, X, 3) uint8.

    Args:
        channels: The nuclear and then the cytoplasm channel. By default a nuclear dye's name decides, or the order.
        cytoplasm: The cytoplasm channel's own file, if `image` holds only the nuclear one.
        haematoxylin: Strength of the nuclear colour.
        eosin: Strength of the cytoplasm's.
    """
    check_positive(haematoxylin=haematoxylin, eosin=eosin)
    both = open_image(image, mpp=mpp, z_step=z_step, axes=axes)
    if cytoplasm is not None:
        both = side_by_side(both.select_channels(channels), open_image(cytoplasm, axes=axes))
    else:
        if both.z_assumed and both.channels == 1:  # One channel cannot be coloured, so the planes are channels.
            both = open_image(image, mpp=mpp, axes="CYX")
        ordered = nuclear_first(both.select_channels(channels))
        both = ordered if channels is None else both.select_channels(channels)
    settings: dict[str, Any] = {"channels": channels, "axes": axes, "mpp": both.mpp, "z_step": both.z_step}
    request = make_record("colorize", inputs=both.files, haematoxylin=haematoxylin, eosin=eosin, **settings)
    if _done(out, request, both.files):
        return Path(out or "")
    note(f"{both.source}: nuclei from {both.channel_names[0]}, cytoplasm from {both.channel_names[1]}.")
    view, window = colorized(both, (haematoxylin, eosin))
    return _deliver(view, out, request, window=window.tolist())
