"""Commands on images, which need no model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

import slidefree
from slidefree.cli.options import Axes, Json, Mpp, ZStep, show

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
