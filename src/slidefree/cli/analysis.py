"""Commands that turn features into answers."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slidefree
from slidefree.cli.options import (
    Channels,
    Data,
    Json,
    Labels,
    Modality,
    Model,
    Mpp,
    OutFolder,
    Precision,
    Seed,
    Slice,
    Split,
    ZStep,
    given,
    show_rows,
    wrote,
)

app = typer.Typer()
mil = typer.Typer(help="Classify slides from their tiles.", no_args_is_help=True)
app.add_typer(mil, name="mil")

Features = Annotated[list[Path], Argument(help="Feature files, ours or TRIDENT's, or folders of them.")]
Slides = Annotated[list[Path] | None, Option(help="A folder of the slides, if they have moved since embed.")]
Folds = Annotated[int, Option(help="Of the cross-validation, unless the sheet has a split column.")]
Epochs = Annotated[int, Option(help="Passes over the training slides.")]
Rate = Annotated[float, Option(help="The learning rate at the start.")]
MaxTiles = Annotated[int, Option(help="Tiles of a slide in one training step. Scoring sees all.")]
Heatmaps = Annotated[bool, Option(help="Draw each slide's maps.")]


@mil.command("train")
def mil_train(
    features: Features,
    labels: Labels,
    out: OutFolder,
    slides: Slides = None,
    folds: Folds = 5,
    epochs: Epochs = 20,
    lr: Rate = 1e-4,
    max_tiles: MaxTiles = 1024,
    seed: Seed = 0,
    heatmaps: Heatmaps = True,
) -> None:
    """Train a slide classifier, and score it on patients that it did not see.

    Example: slidefree mil train features --labels labels.csv --out classifier
    """
    show_rows([slidefree.mil_train(**locals())], ("slides", "patients", "auc", "auc_interval", "accuracy"))
    wrote(out / "report.html")


@mil.command("predict")
def mil_predict(
    inputs: Annotated[list[Path], Argument(help="Feature files or slides, or folders of either.")],
    model: Model,
    out: OutFolder,
    encoder: Annotated[str | None, Option(help="For slides: the encoder of the training features.")] = None,
    slides: Slides = None,
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
    modality: Modality = None,
    z: Slice = None,
    precision: Precision = "auto",
    heatmaps: Heatmaps = True,
) -> None:
    """Classify new slides.

    Example: slidefree mil predict new/*.tif --model classifier --encoder encoder --out predictions
    """
    show_rows(slidefree.mil_predict(**locals()))
    wrote(out / "report.html")


@mil.command("compare")
def mil_compare(
    inputs: Annotated[list[Path], Argument(help="Folders of features or, with --model, of slides.")],
    labels: Labels,
    out: OutFolder,
    models: Annotated[list[str] | None, Option("--model", help="An encoder; repeat it for each.")] = None,
    modalities: Annotated[str | None, Option(help="Of each input, such as he,fluorescence.")] = None,
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
    precision: Precision = "auto",
    folds: Folds = 5,
    epochs: Epochs = 20,
    lr: Rate = 1e-4,
    max_tiles: MaxTiles = 1024,
    seed: Seed = 0,
) -> None:
    """Compare encoders on the same folds, in each modality and from H&E to the other. The first is the reference.

    Example: slidefree mil compare he sim --model owkin/phikon-v2 --model encoder --labels labels.csv --out table
    """
    show_rows(slidefree.mil_compare(**locals()), ("encoder", "trained_on", "tested_on", "auc", "auc_interval"))
    wrote(out / "report.html")


@app.command()
def cluster(
    features: Features,
    out: OutFolder,
    prototypes: Annotated[int, Option(help="How many clusters.")] = 8,
    slides: Slides = None,
    em_steps: Annotated[int, Option(help="Steps that fit the mixture to each slide.")] = 1,
    fill_edges: Annotated[bool, Option(help="Judge edge tiles by the nearby tissue, not by their glass.")] = True,
    seed: Seed = 0,
) -> None:
    """Sort tiles into kinds of tissue, with colours matched across the modalities.

    Example: slidefree cluster features/he features/sim --out clusters
    """
    slidefree.cluster(**locals())
    wrote(out / "report.html")


@app.command()
def search(
    query: Annotated[Path, Argument(help="A tile, a slide, or a slide's feature file.")],
    in_: Annotated[list[Path], Option("--in", help="The cohort's features; repeat it for several folders.")],
    out: Annotated[Path | None, Option(help="A folder for a page with the pictures.")] = None,
    model: Annotated[str | None, Option(help="The cohort's encoder. [default: by its name]")] = None,
    region: Annotated[str | None, Option(help="x,y,width,height in the query's pixels.")] = None,
    top: Annotated[int, Option(help="How many tiles.")] = 10,
    among: Annotated[str | None, Option(help="he, fluorescence or all. [default: he, if there is any]")] = None,
    slides: Slides = None,
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
    modality: Modality = None,
    z: Slice = None,
    as_json: Json = False,
) -> None:
    """Find the tiles of a cohort that are most like a tile or a region.

    Example: slidefree search sim.tif --region 900,400,256,256 --in features/he --model encoder --out matches
    """
    show_rows(slidefree.search(**given(locals())), as_json=as_json)


@app.command()
def umap(
    models: Annotated[list[str], Option("--model", help="An encoder, or a run for all its stages; repeatable.")],
    data: Data,
    out: OutFolder,
    split: Split = None,
    pairs: Annotated[int, Option(help="At most so many.")] = 1000,
    precision: Precision = "auto",
    seed: Seed = 0,
) -> None:
    """Picture how the two modalities' embeddings mix, stage by stage.

    Example: slidefree umap --model owkin/phikon-v2 --model encoder --data tiles --out maps
    """
    slidefree.umap(**locals())
    wrote(out / "report.html")
