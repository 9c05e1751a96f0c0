"""Commands that train and score models."""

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
    Model,
    Mpp,
    OutFolder,
    Precision,
    Split,
    ZStep,
    given,
    show,
    show_rows,
    wrote,
)
from slidefree.errors import InputError

app = typer.Typer()
train = typer.Typer(help="Train a model. Repeat the command to resume.", no_args_is_help=True)
evaluate = typer.Typer(help="Score a model.", no_args_is_help=True)
ablate = typer.Typer(help="Measure what each part of a method adds.", no_args_is_help=True)
app.add_typer(train, name="train")
app.add_typer(evaluate, name="evaluate")
app.add_typer(ablate, name="ablate")

WITH_RECIPE_FIELDS = {"allow_extra_args": True, "ignore_unknown_options": True}
Recipe = Annotated[str, Option(help="paper, finetune, quick, quick-classify, or a YAML file.")]
Init = Annotated[str | None, Option(help="A model to start from. [default: the recipe's]")]


def _settings(words: list[str]) -> dict[str, str]:
    """`--name value` and `--name=value` as a dictionary. A bare `--name` is true."""
    values: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            values[name] = [value] * bool(value)
        elif values:
            values[name].append(word)
        else:
            raise InputError(f"{word!r} is not an option. Write a recipe's field as --name value.")
    return {name: " ".join(given) or "true" for name, given in values.items()}


@train.command("simpler", context_settings=WITH_RECIPE_FIELDS)
def train_simpler(
    context: typer.Context,
    data: Data,
    out: OutFolder,
    recipe: Recipe = "finetune",
    init: Init = None,
    stages: Annotated[str, Option(help="Which stages to run.")] = "1,2,3,4",
) -> None:
    """Train the SIMPLER encoder on paired tiles. Any field of the recipe can follow, such as --batch-size 8.

    Example: slidefree train simpler --data tiles --out encoder --recipe quick
    """
    wrote(
        slidefree.train_simpler(data=data, out=out, recipe=recipe, init=init, stages=stages, **_settings(context.args))
    )


@train.command("stainer", context_settings=WITH_RECIPE_FIELDS)
def train_stainer(
    context: typer.Context,
    data: Data,
    out: OutFolder,
    recipe: Annotated[str, Option(help="paper, finetune, quick, distill, a baseline, or a file.")] = "finetune",
    init: Init = None,
    stages: Annotated[str, Option(help="Which stages to run.")] = "pretrain,translate",
) -> None:
    """Train a stainer on phase volumes and unpaired H&E. Any field of the recipe can follow, such as --lr 1e-4.

    Example: slidefree train stainer --data volumes --out stainer --recipe quick
    """
    wrote(slidefree.train_stainer(**given(locals()), **_settings(context.args)))


@ablate.command("stainer", context_settings=WITH_RECIPE_FIELDS)
def ablate_stainer(
    context: typer.Context,
    data: Data,
    out: OutFolder,
    recipe: Recipe = "finetune",
    minutes: Annotated[float | None, Option(help="Of training for each. [default: the full method's]")] = None,
    features: Annotated[str | None, Option(help="For realism. [default: inception, or else dinov2]")] = None,
    segmenter: Annotated[str | None, Option(help="[default: cellpose, or else classical]")] = None,
    tiles: Annotated[int, Option(help="Crops of each domain, for realism.")] = 1000,
) -> None:
    """Train the stainer, its two ablations and three baselines for the same time, and score them.

    Example: slidefree ablate stainer --data volumes --out table --recipe quick --minutes 10
    """
    show_rows(slidefree.ablate_stainer(**given(locals()), **_settings(context.args)))
    wrote(out / "report.html")


@ablate.command("simpler", context_settings=WITH_RECIPE_FIELDS)
def ablate_simpler(
    context: typer.Context,
    slides: Annotated[Path, Argument(help="The folder of labelled slide-free slides.")],
    data: Data,
    labels: Labels,
    out: OutFolder,
    recipe: Recipe = "finetune",
    init: Init = None,
    mpp: Mpp = None,
    z_step: ZStep = None,
    channels: Channels = None,
) -> None:
    """Train SIMPLER and its controls, and classify slides with each. Any field of the recipe can follow.

    Example: slidefree ablate simpler slides/sim --data tiles --labels labels.csv --out ablation --recipe quick
    """
    show_rows(
        slidefree.ablate_simpler(**given(locals()), **_settings(context.args)), ("encoder", "auc", "auc_interval")
    )
    wrote(out / "report.html")


@evaluate.command("alignment")
def evaluate_alignment(
    model: Model,
    data: Data,
    split: Split = None,
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Cross-modal recall on paired tiles, and the accuracy of a fresh modality probe."""
    show(slidefree.evaluate_alignment(model=model, data=data, split=split, precision=precision), as_json)
