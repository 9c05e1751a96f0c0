"""Commands that make training data."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slidefree
from slidefree.cli.options import Axes, Channels, MinTissue, Mpp, OutFolder, Slice, ZStep, wrote

app = typer.Typer()
dataset = typer.Typer(help="Build a training set as Parquet.", no_args_is_help=True)
app.add_typer(dataset, name="dataset")


@app.command()
def simulate(
    out: OutFolder,
    seed: int = 0,
    preset: Annotated[str, Option(help="tiny, small or benchmark.")] = "small",
    parts: Annotated[str, Option(help="Which parts to write.")] = "pairs,slides,volumes,raw",
) -> None:
    """Write simulated cohorts with their ground truth."""
    wrote(slidefree.simulate(**locals()))


@dataset.command("pairs")
def dataset_pairs(
    pairs: Annotated[Path, Argument(help="A table with the columns he and sim, and optionally patient and split.")],
    out: OutFolder,
    mpp: Mpp = None,
    z_step: ZStep = None,
    he_mpp: Annotated[float | None, Option(help="--mpp for the H&E files alone.")] = None,
    sim_mpp: Annotated[float | None, Option(help="--mpp for the slide-free files alone.")] = None,
    tile_mpp: Annotated[float, Option(help="Tile pixel size in µm.")] = 0.5,
    tile_size: Annotated[int, Option(help="Tile side in pixels.")] = 256,
    min_tissue: MinTissue = 0.25,
    aligned: Annotated[bool, Option("--aligned", help="Take each pair as registered, without checking.")] = False,
    channels: Channels = None,
    z: Slice = None,
    axes: Axes = None,
) -> None:
    """Paired H&E and slide-free tiles. Pairs that are not yet aligned are registered on the way."""
    wrote(slidefree.dataset_pairs(**locals()))


@dataset.command("histobit3d")
def dataset_histobit3d(
    out: OutFolder,
    source: Annotated[Path | None, Argument(help="A folder in the BIT authors' layout.")] = None,
    volumes: Annotated[list[Path] | None, Option(help="A phase volume, or a folder of them. Repeatable.")] = None,
    he: Annotated[list[Path] | None, Option(help="An H&E slide, or a folder of them. Repeatable.")] = None,
    fluorescence: Annotated[list[Path] | None, Option(help="Registered volumes, named as the phase ones.")] = None,
    splits: Annotated[Path | None, Option(help="A table with name, and split, patient or both.")] = None,
    mpp: Mpp = None,
    z_step: ZStep = None,
    volume_mpp: Annotated[float | None, Option(help="The volumes' pixel size in µm, in place of their own.")] = None,
    he_mpp: Annotated[float | None, Option(help="The H&E's pixel size in µm, in place of its own.")] = None,
    tile_mpp: Annotated[float | None, Option(help="Tile pixel size in µm. [default: the first volume's]")] = None,
    tile_size: Annotated[int, Option(help="Tile side in pixels.")] = 512,
    axes: Axes = None,
) -> None:
    """Tiles of phase volumes, their fluorescence and unpaired H&E."""
    wrote(slidefree.dataset_histobit3d(**locals()))
