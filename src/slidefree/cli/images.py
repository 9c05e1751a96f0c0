"""Commands on images, which need no model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slidefree
from slidefree.cli.options import Axes, Channels, Json, Mpp, OutFolder, OutImage, Slice, ZStep, show, wrote

app = typer.Typer()


@app.command()
def inspect(
    file: Annotated[Path, Argument(help="An image, or a folder of slices.")],
    mpp: Mpp = None,
    z_step: ZStep = None,
    axes: Axes = None,
    as_json: Json = False,
) -> None:
    """Show the axes, type and spacing that slidefree reads from a file."""
    show(slidefree.inspect(file, mpp=mpp, z_step=z_step, axes=axes), as_json)


@app.command()
def register(
    fixed: Annotated[Path, Argument(help="The image whose grid is kept, usually the slide-free one.")],
    moving: Annotated[Path, Argument(help="The image to move onto it.")],
    out: OutFolder,
    mpp: Mpp = None,
    z_step: ZStep = None,
    fixed_mpp: Annotated[float | None, Option(help="The fixed image's pixel size, in place of its own.")] = None,
    moving_mpp: Annotated[float | None, Option(help="The moving image's pixel size, in place of its own.")] = None,
    landmarks: Annotated[Path | None, Option(help="A table of fixed_x, fixed_y, moving_x, moving_y in pixels.")] = None,
    z: Slice = None,
    axes: Axes = None,
) -> None:
    """Align two slides of one tissue, and report how well.

    Example: slidefree register sim.ome.tif he.svs --out registered
    """
    slidefree.register(**locals())
    wrote(out)


@app.command()
def reconstruct(
    frames: Annotated[Path, Argument(help="Three frames per field: a stack, or a folder of fields or frames.")],
    out: OutImage,
    positions: Annotated[
        Path | None, Option(help="A table of file, x_um, y_um. [default: FRAMES/positions.csv]")
    ] = None,
    flat: Annotated[Path | None, Option(help="An image of an evenly glowing slide. [default: estimated]")] = None,
    mpp: Mpp = None,
    z_step: ZStep = None,
    axes: Axes = None,
) -> None:
    """Section raw three-phase SIM frames, and join the fields into a mosaic."""
    wrote(slidefree.reconstruct(**locals()))


@app.command()
def deconvolve(
    volume: Annotated[Path, Argument(help="A widefield fluorescence stack.")],
    out: OutImage,
    na: Annotated[float | None, Option(help="Numerical aperture. [default: the file's]")] = None,
    wavelength: Annotated[
        str | None, Option(help="Emission in µm or nm, or one per channel. [default: the file's]")
    ] = None,
    psf: Annotated[Path | None, Option(help="A stack of one bead, in place of --na and --wavelength.")] = None,
    iterations: Annotated[int, Option(help="More sharpen more, and amplify noise.")] = 20,
    offset: Annotated[float, Option(help="The camera's dark level.")] = 0.0,
    index: Annotated[float, Option(help="The tissue's refractive index.")] = 1.35,
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
    axes: Axes = None,
) -> None:
    """Sharpen a fluorescence volume in 3D, by Richardson-Lucy."""
    wrote(slidefree.deconvolve(**locals()))


@app.command()
def colorize(
    image: Annotated[Path, Argument(help="A nuclear and a cytoplasm channel, or the nuclear one alone.")],
    out: OutImage,
    channels: Annotated[str | None, Option(help="The nuclear and then the cytoplasm channel.")] = None,
    cytoplasm: Annotated[Path | None, Option(help="The cytoplasm channel, if it has a file of its own.")] = None,
    haematoxylin: Annotated[float, Option(help="Strength of the nuclear colour.")] = 1.0,
    eosin: Annotated[float, Option(help="Strength of the cytoplasm's colour.")] = 1.0,
    mpp: Mpp = None,
    z_step: ZStep = None,
    axes: Axes = None,
) -> None:
    """Show two-channel fluorescence in the colours of H&E, with no model."""
    wrote(slidefree.colorize(**locals()))
