"""Options that several commands share, and how results are printed."""

import json
from collections.abc import Mapping, Sequence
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
Modality = Annotated[str | None, Option(help="he or fluorescence. [default: from the background]")]
Data = Annotated[Path, Option(help="A folder from `slidefree dataset`.")]
Split = Annotated[str | None, Option(help="[default: test, or else validation, or else train]")]
Labels = Annotated[Path, Option(help="A table with the columns slide and label, and perhaps patient and split.")]
Seed = Annotated[int, Option(help="Decides every random draw.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A command's arguments, less those that only the command line has."""
    return {name: value for name, value in arguments.items() if name not in ("as_json", "context")}


def show(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:  # JSON has no word for either of these, and readers take 1e999 for infinity.
        spelled = {"NaN": "null", "Infinity": "1e999"}
        values = {json.dumps(name): json.dumps(value) for name, value in result.items()}
        typer.echo("{" + ", ".join(f"{name}: {spelled.get(text, text)}" for name, text in values.items()) + "}")
        return
    width = max(map(len, result))
    for name, value in result.items():
        text = "unknown" if value is None else f"{value:.6g}" if isinstance(value, float) else value
        typer.echo(f"{name:<{width}}  {text}")


def show_rows(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = (), *, as_json: bool = False) -> None:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return " to ".join(map(text, value))
        return f"{value:.3f}" if isinstance(value, float) else str(value)

    if as_json:
        typer.echo(json.dumps({"rows": rows}))
        return
    lines = [header := list(columns or rows[0]), *([text(row.get(name, "")) for name in header] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        typer.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def wrote(path: object) -> None:
    typer.echo(f"Wrote {path}", err=True)
