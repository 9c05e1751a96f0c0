"""Commands that run or convert a model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import slidefree
from slidefree.cli.options import (
    Axes,
    Channels,
    MinTissue,
    Modality,
    Model,
    Mpp,
    OutFolder,
    OutImage,
    Precision,
    Slice,
    ZStep,
    wrote,
)

app = typer.Typer()


@app.command()
def embed(
    slides: Annotated[list[Path], Argument(help="Slides, or folders of them.")],
    model: Model,
    out: OutFolder,
    mpp: Mpp = None,
    z_step: ZStep = None,
    tile_mpp: Annotated[float | None, Option(help="Tile pixel size in µm. [default: the model's, or 0.5]")] = None,
    tile_size: Annotated[int | None, Option(help="Tile side in pixels. [default: the model's, or 256]")] = None,
    channels: Channels = None,
    modality: Modality = None,
    z: Slice = None,
    axes: Axes = None,
    min_tissue: MinTissue = 0.1,
    precision: Precision = "auto",
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Embed the tissue tiles of slides into OUT/<slide>.h5.

    Example: slidefree embed slides/*.svs --model facebook/dinov2-small --out features
    """
    slidefree.embed(**locals())
    wrote(out)


@app.command()
def stain(
    volume: Annotated[Path, Argument(help="The image, stack or folder of slices to stain.")],
    model: Model,
    out: OutImage,
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
    axes: Axes = None,
    precision: Precision = "auto",
    doubt: Annotated[bool, Option("--doubt", help="Also map where it guesses, into X.doubt.ome.tif.")] = False,
    viewer: Annotated[Path | None, Option(help="X.html, to swipe between input and stain, with the doubt.")] = None,
) -> None:
    """Stain a slide-free volume as virtual H&E.

    Example: slidefree stain stack.tif --model stainer --out stack.ome.tif --mpp 0.1625 --z-step 0.5
    """
    wrote(slidefree.stain(**locals()))


@app.command()
def convert(
    checkpoint: Annotated[Path, Argument(help="A weights file, or the run folder or timm folder that holds it.")],
    out: OutFolder,
    mpp: Annotated[float | None, Option(help="Training pixel size in µm. [default: 0.1625, or 0.5 for a ViT]")] = None,
    heads: Annotated[int | None, Option(help="Attention heads, where no config.json gives them.")] = None,
    preprocessing: Annotated[str, Option(help="A generator's: the authors' notebooks or paper.")] = "notebooks",
) -> None:
    """Make a model folder from the BIT authors' checkpoint or a timm ViT."""
    wrote(slidefree.convert(**locals()))


@app.command()
def publish(
    folder: Annotated[Path, Argument(help="A model or a dataset.")],
    repo: Annotated[str, Option(help="ORG/NAME on the Hub.")],
    public: Annotated[bool, Option("--public", help="Let everyone see it.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the files, and touch no network.")] = False,
    include: Annotated[list[Path] | None, Option(help="One more file to send; repeatable.")] = None,
    keep_ids: Annotated[bool, Option("--keep-ids", help="Send a dataset's slide names and patient ids.")] = False,
) -> None:
    """Check a model or a dataset, and upload its own files to a private repository.

    Example: slidefree publish encoder --repo my-lab/simpler-prostate
    """
    slidefree.publish(**locals())


@app.command()
def demo(out: OutFolder) -> None:
    """Run both jobs end to end with the small demo models, offline, and write OUT/index.html."""
    wrote(slidefree.demo(**locals()))
