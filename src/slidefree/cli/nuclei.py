"""Commands that check a stain."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slidefree
from slidefree.cli.options import (
    Axes,
    Channels,
    Json,
    Modality,
    Mpp,
    OutFolder,
    OutImage,
    Seed,
    ZStep,
    given,
    show,
    wrote,
)
from slidefree.cli.training import evaluate, train

app = typer.Typer()

Segmenter = Annotated[str, Option(help="cellpose, or classical, which is fast and needs no weights.")]
Weights = Annotated[str | None, Option(help="Cellpose's: a file, a folder or a Hub name. [default: Cellpose-SAM]")]
Diameter = Annotated[float, Option(help="Of a usual nucleus, in µm.")]
OwnMpp = Annotated[float | None, Option(help="That side's pixel size in µm, in place of its files'.")]
Kind = Annotated[str | None, Option(help="labels, he or fluorescence. [default: from the pixels]")]


@app.command()
def nuclei(
    volume: Annotated[Path, Argument(help="An H&E or fluorescence image or stack.")],
    out: OutImage,
    segmenter: Segmenter = "cellpose",
    from_masks: Annotated[bool, Option("--from-masks", help="VOLUME holds 2D masks, which are only merged.")] = False,
    weights: Weights = None,
    diameter: Diameter = 8.0,
    views: Annotated[str, Option(help="xy, or all for Cellpose on the xz and yz planes too.")] = "xy",
    modality: Modality = None,
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
    axes: Axes = None,
) -> None:
    """Find nuclei in 3D. Writes their labels, and a table of them beside it.

    Example: slidefree nuclei stained.ome.tif --out nuclei.ome.tif --segmenter classical
    """
    wrote(slidefree.nuclei(**locals()))


@app.command()
def view(
    input: Annotated[Path, Argument(help="The image or stack that was stained.")],
    stained: Annotated[Path, Argument(help="Its stain.")],
    out: Annotated[Path, Option(help="X.html.")],
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
    axes: Axes = None,
) -> None:
    """Write one page on which to swipe between an input and its stain, at any depth."""
    wrote(slidefree.view(**locals()))


@evaluate.command("nuclei")
def evaluate_nuclei(
    predicted: Annotated[Path, Argument(help="A stained volume, or its labels.")],
    truth: Annotated[Path, Argument(help="A registered fluorescence volume, or the true labels.")],
    mpp: Mpp = None,
    z_step: ZStep = None,
    predicted_mpp: OwnMpp = None,
    truth_mpp: OwnMpp = None,
    predicted_is: Kind = None,
    truth_is: Kind = None,
    channels: Annotated[str | None, Option(help="The truth's nuclear channel, by name or by index from 0.")] = None,
    axes: Axes = None,
    segmenter: Segmenter = "cellpose",
    weights: Weights = None,
    diameter: Diameter = 8.0,
    iou: Annotated[float, Option(help="The least intersection over union of a kept nucleus.")] = 0.5,
    viewer: Annotated[Path | None, Option(help="X.html, to see the kept, invented and missed nuclei.")] = None,
    input: Annotated[Path | None, Option(help="What the viewer shows beside the stain. [default: the truth]")] = None,
    as_json: Json = False,
) -> None:
    """Are the nuclei true? 3D Dice, HD95, mean volume, F1, and the invented and missed ones.

    Example: slidefree evaluate nuclei stained.ome.tif hoechst.ome.tif --viewer check.html
    """
    show(slidefree.evaluate_nuclei(**given(locals())), as_json)


@evaluate.command("realism")
def evaluate_realism(
    fake: Annotated[Path, Argument(help="Stained images: a folder, an image or a volume.")],
    real: Annotated[Path, Argument(help="Real H&E, likewise.")],
    features: Annotated[str, Option(help="inception, dinov2, or an encoder's folder or Hub name.")] = "inception",
    weights: Annotated[Path | None, Option(help="A copy of Inception's weights. [default: downloaded]")] = None,
    tile_size: Annotated[int, Option(help="Larger images are cut into tiles of this side.")] = 512,
    max_tiles: Annotated[int, Option(help="Of each side.")] = 10_000,
    mpp: Mpp = None,
    z_step: ZStep = None,
    fake_mpp: OwnMpp = None,
    real_mpp: OwnMpp = None,
    as_json: Json = False,
) -> None:
    """Does it look like H&E? FID and KID, with the floor that real tiles reach against each other."""
    show(slidefree.evaluate_realism(**given(locals())), as_json)


@train.command("nuclei")
def train_nuclei(
    data: Annotated[Path, Option(help="A table with the columns image and labels.")],
    out: OutFolder,
    init: Weights = None,
    diameter: Diameter = 8.0,
    epochs: int = 100,
    lr: float = 1e-5,
    seed: Seed = 0,
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
) -> None:
    """Fine-tune Cellpose on your own labelled nuclei, for --weights. It starts over if it is stopped."""
    show(slidefree.train_nuclei(**locals()), as_json=False)
    wrote(out)
