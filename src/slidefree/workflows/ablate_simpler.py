"""`slidefree ablate simpler`."""

import os
from pathlib import Path
from typing import Any

from slidefree.analysis.cohort import Paths, as_paths
from slidefree.analysis.folds import classes_of
from slidefree.analysis.mil import MilSettings
from slidefree.data.labels import read_labels
from slidefree.data.tiles import dataset_record
from slidefree.errors import InputError
from slidefree.imaging.image import Channels
from slidefree.outputs import check_command
from slidefree.training.recipe import load_recipe
from slidefree.training.simpler.recipes import RECIPES, STAGES
from slidefree.training.tracking import step_seconds
from slidefree.workflows.batch import name_inputs
from slidefree.workflows.compare import RESULTS, Arm, compare_arms
from slidefree.workflows.slide_features import embedded_cohort
from slidefree.workflows.train_simpler import train_simpler

STAGE_NAMES = "Joint DINO", "With the domain loss", "With the contrastive loss", "With reconstruction"


def ablate_simpler(
    slides: Paths,
    *,
    data: str | os.PathLike[str],
    labels: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = "finetune",
    init: str | os.PathLike[str] | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
    **overrides: Any,
) -> list[dict[str, Any]]:
    """What each of SIMPLER's losses adds to slide classification. The same call resumes.

    It trains three encoders: the curriculum, and DINO alone for as long, on both modalities and on the slide-free one.

    Args:
        slides: The labelled slide-free slides, or folders of them. Their patients must not be in `data`.
        data: A folder from `dataset_pairs`.
        overrides: Any field of the recipe.

    Returns:
        Rows as from `mil_compare`. The reference is the starting encoder, if the recipe has one.
    """
    overrides |= {} if init is None else {"init": os.fspath(init)}
    settings, folder = load_recipe(os.fspath(recipe), RECIPES, overrides), Path(out)
    check_command(folder, "ablate simpler", RESULTS)
    names = name_inputs(as_paths(slides), expand_folders=True)
    sheet = read_labels(Path(labels), names)
    classes_of(sheet, [name for name, row in sheet.slides.items() if row.label])
    if 0 in settings.steps:
        raise InputError(f"--steps is {settings.steps}. An ablation needs steps in all four stages.")

    def train(name: str, **changes: Any) -> Path:
        return train_simpler(data=data, out=folder / "runs" / name, recipe=recipe, **overrides | changes)

    full = train("curriculum")
    steps = _equal_time_steps(full, settings.steps)
    models: dict[str, Any] = {"Starting encoder": settings.init} if settings.init else {}
    models["Slide-free DINO, equal time"] = train("slide-free-dino", steps=(steps, 0, 0, 0), sim_only=True)
    models |= {name: full / f"stages/stage{stage}" for stage, name in enumerate(STAGE_NAMES, 1)}
    models["Joint DINO, equal time"] = train("joint-dino", steps=(steps, 0, 0, 0))

    # All see the tiles that the dataset has, whatever size the starting encoder was made for.
    options = {key: dataset_record(Path(data))["settings"][key] for key in ("tile_size", "tile_mpp")}
    options |= {"mpp": mpp, "z_step": z_step, "channels": channels, "modality": "fluorescence"}
    arms = [
        Arm(name, "fluorescence", embedded_cohort(as_paths(slides), model, folder / "features" / str(row), options))
        for row, (name, model) in enumerate(models.items(), 1)
    ]
    return compare_arms(arms, Path(labels), MilSettings(), folder, "ablate simpler", "What each loss adds")


def _equal_time_steps(run: Path, steps: tuple[int, ...]) -> int:
    """How many steps of stage 1 take as long as all the stages did."""
    seconds = step_seconds(run)
    # No later stage does less work than the first, whatever a busy machine made of the timings.
    return round(sum(count * max(1, seconds[stage] / seconds[1]) for count, stage in zip(steps, STAGES, strict=True)))
