"""What the training commands share."""

import gc
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from slidefree.errors import TrainingError
from slidefree.hub.cards import CARD, CURVES, ModelFacts, inherited, model_card, write_card
from slidefree.outputs import check_folder, check_not_input, check_replaceable
from slidefree.progress import note
from slidefree.provenance import Record
from slidefree.reports.pages import save_figure
from slidefree.training.recipe import LoopSettings
from slidefree.training.tracking import read_log

MODEL_FILES = "config.json", "model.safetensors", "preprocessor_config.json", "training.safetensors", CARD, CURVES
CURVED = "train/loss", "generator/loss", "discriminator/loss", "validation/recall_at_1", "validation/dice"
PRIVATE = "init", "subset", "validation_features"  # They may hold a path, or a name of the user's.


def check_run_folder(folder: Path, data: Path, init: str | None) -> None:
    check_not_input(folder, [data, *([Path(init)] if init else [])])
    check_folder(folder, MODEL_FILES)
    check_replaceable(folder / "log.jsonl", ours=(folder / "checkpoints").is_dir())


def within_memory[Recipe: LoopSettings](train: Callable[[Recipe], None], recipe: Recipe, folder: Path) -> None:
    """When memory runs out, resume with gradient checkpointing, which learns the same.

    A smaller batch would not, as it has other negatives and statistics. So that is the user's choice.
    """
    with suppress(torch.OutOfMemoryError):
        return train(recipe)
    if recipe.gradient_checkpointing or int(os.environ.get("WORLD_SIZE", 1)) > 1:  # The others would wait for this one.
        resume = "" if recipe.gradient_checkpointing else "Resume with --gradient-checkpointing true. Failing that: "
        raise TrainingError(
            f"{folder}: the GPU's memory ran out. {resume}"
            "Train into a new --out with a lower --batch-size and a higher --accumulation."
        )
    note("The GPU's memory ran out. Going on from the last checkpoint, with --gradient-checkpointing.")
    gc.collect()
    torch.cuda.empty_cache()
    within_memory(train, replace(recipe, gradient_checkpointing=True), folder)


def write_run_card(
    staged: Path, target: Path, run: Path, kind: str, dataset: Record, results: Mapping[str, Any], scored_on: str
) -> None:
    """The card and the curves of the model in `staged`, which will become `target`."""
    recipe, log = results["recipe"], read_log(run / "log.jsonl")
    curves = {name: [(line["step"], line[name]) for line in log if name in line] for name in CURVED}
    drawn = any(curves.values()) and find_spec("matplotlib") is not None  # A minimal environment lacks it.
    if drawn:
        from slidefree.reports.charts import curve_chart

        save_figure(staged / CURVES, curve_chart({name: points for name, points in curves.items() if points}))
    subsets = dataset["results"]["configs"]
    counts = subsets[recipe.get("subset") or next(iter(subsets))]
    data = {f"Tiles in {split}": count for split, count in counts.items()}
    data |= {key: dataset["settings"][key] for key in ("tile_size", "tile_mpp") if dataset["settings"].get(key)}
    facts = ModelFacts(
        kind=kind,
        data=data,
        recipe={name: value for name, value in recipe.items() if name not in PRIVATE},
        scores={name: value for name, value in results["validation"].items() if name != "best"},
        scored_on=scored_on,
        origin=inherited(recipe["init"]),
        curves=drawn,
    )
    write_card(staged, model_card(facts), target)
