"""Options that several commands share, and how results are printed."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

Model = Annotated[str, Option(help="A model folder or Hub name.")]
OutFolder = Annotated[Path, Option(help="The folder to write.")]
OutImage = Annotated[Path, Option(help="X.ome.tif or X.ome.zarr.")]
Mpp = Annotated[float | None, Option(help="Pixel size in µm. Overrides one input's; in a batch, fills in for none.")]
ZStep = Annotated[float | None, Option(help="Distance between slices in µm, likewise.")]
Axes = Annotated[str | None, Option(help="The stored axes, such as ZYX or CYX, where the file does not say.")]
Channels = Annotated[str | None, Option(help="Channels by name or by index from 0, such as 0,2 or DAPI.")]
Slice = Annotated[int | None, Option(help="Which slice of a stack, from 0.")]
MinTissue = Annotated[float, Option(help="The share of a tile that must be tissue.")]
Precision = Annotated[str, Option(help="auto, fp32, bf16, fp16 or int8. auto is 16-bit where that is native.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def show(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(result))
        return
    width = max(map(len, result))
    for name, value in result.items():
        typer.echo(f"{name:<{width}}  {'unknown' if value is None else value}")


def wrote(path: object) -> None:
    typer.echo(f"Wrote {path}", err=True)
