"""`slidefree train stainer`."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from slidefree.data.stain_tiles import StainTiles
from slidefree.errors import InputError, check_choice
from slidefree.inference.image_features import load_extractor
from slidefree.inference.nuclei import Segmenter
from slidefree.inference.stainer import Stainer
from slidefree.outputs import folder_is_current, staged_folder
from slidefree.progress import note
from slidefree.provenance import Record, make_record
from slidefree.reports.pictures import save_picture, tile_sheet
from slidefree.training.loop import Figures, start_run
from slidefree.training.recipe import load_recipe
from slidefree.training.stainer.networks import Networks
from slidefree.training.stainer.recipes import RECIPES, STAGES, StainerRecipe
from slidefree.training.stainer.setup import Setup
from slidefree.workflows.runs import check_run_folder, within_memory, write_run_card
from slidefree.workflows.stain_scores import PICTURED, Judge

VALIDATION_SIDE, VALIDATION_VOLUMES = 512, 2


def train_stainer(
    *,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = "finetune",
    init: str | os.PathLike[str] | None = None,
    stages: str | Sequence[str] = "pretrain,translate",
    **overrides: Any,
) -> Path:
    """Train a stainer on phase volumes and unpaired H&E. The same call resumes a run that was stopped.

    Writes the model that validated best to `out`, and the pretrained one to `out/stages/pretrain`.

    Args:
        data: A folder from `dataset_histobit3d`.
        recipe: "paper", "finetune", "quick" or "distill"; a baseline, such as "cyclegan"; or a YAML file.
        init: A stainer to start from, in place of pretraining. For "distill", the teacher.
        overrides: Any field of the recipe.
    """
    settings = load_recipe(os.fspath(recipe), RECIPES, overrides | ({} if init is None else {"init": os.fspath(init)}))
    wanted = [stage.strip() for stage in (stages.split(",") if isinstance(stages, str) else stages)]
    for stage in wanted:
        check_choice("stages", stage, STAGES)
    return run_recipe(Path(data), Path(out), settings, wanted)


def run_recipe(data: Path, folder: Path, recipe: StainerRecipe, wanted: Sequence[str] = STAGES) -> Path:
    if recipe.distill and recipe.init is None:
        raise InputError("Distilling needs a teacher. Give a trained stainer with --init.")
    check_run_folder(folder, data, recipe.init)
    StainTiles(data, "train", recipe.subset)  # A wrong folder is refused before anything is written.
    within_memory(partial(_run_stages, data, folder, wanted), recipe, folder)
    return folder


def _run_stages(data: Path, folder: Path, wanted: Sequence[str], recipe: StainerRecipe) -> None:
    with start_run(folder, recipe) as run:
        with run.accelerator.local_main_process_first():  # The first fills the caches for the others.
            setup = Setup(data, recipe)
            judge = _judge(setup) if run.accelerator.is_main_process else None
        networks, dataset = setup.networks, [setup.tiles.record[key] for key in ("inputs", "settings")]
        recipe = setup.recipe
        steps = {stage: count for stage, count in zip(STAGES, recipe.steps, strict=True) if count}
        if not steps.keys() & set(wanted):
            raise InputError("None of the chosen --stages has steps. Baselines and runs with --init skip pretraining.")
        essence: dict[str, Any] = recipe.essence() | {"init": None, "data": dataset}
        request = make_record("train stainer", model_sha256=setup.start_sha256, **essence)
        done = {stage: run.steps_done(stage, request) for stage in steps}
        if "pretrain" not in wanted and done.get("pretrain", 0) < steps.get("pretrain", 0):
            raise InputError(
                f"{folder}: is not pretrained yet. Add pretrain to --stages, or give --steps 0,N or --init."
            )
        for stage in (stage for stage in steps if stage == "pretrain" or stage in wanted):
            validate = partial(_validate, networks, judge, folder / "validation" / stage, request)
            run.train(setup.objective(stage), request, validate, first_step=recipe.steps[0] * (stage == "translate"))
            if stage == "pretrain":
                networks.share_pretraining()
            target, record = folder / "stages" / stage if stage == "pretrain" else folder, request | {"stage": stage}
            if run.accelerator.is_main_process and not folder_is_current(target, record):
                results = {
                    "recipe": asdict(recipe),
                    "validation": run.log.last("validation/", **{"validation/best": 1}),
                }
                with staged_folder(target, record | {"results": results}) as staged:
                    networks.save(staged)
                    own = judge is not None and (judge.phase is setup.crops.phase or judge.he is setup.crops.he)
                    scored_on = "training" if own else "validation"
                    write_run_card(staged, target, folder, "stainer", setup.tiles.record, results, scored_on)
        run.accelerator.wait_for_everyone()


def _judge(setup: Setup) -> Judge:
    recipe, features = setup.networks.recipe, None
    try:
        features = load_extractor(recipe.validation_features) if recipe.validation_features != "none" else None
    except InputError as error:
        note(f"Validation goes without a distance to real H&E, because: {error}")
    phase, he, size = setup.held_out(["validation"])
    segmenter = Segmenter("classical", diameter=recipe.diameter)
    return Judge(phase, he, size, recipe.validation_tiles, features, segmenter, VALIDATION_SIDE, VALIDATION_VOLUMES)


def _validate(networks: Networks, judge: Judge | None, stem: Path, record: Record, step: int) -> Figures:
    """Score and picture the stain. The best has the highest Dice or, without fluorescence, the least distance."""
    assert judge is not None
    if stem.name == "pretrain":
        return {}
    model = networks.current()
    scores, stained = judge(
        Stainer(model, precision=networks.recipe.precision, processor=networks.processor, export=False)
    )
    score = scores.get("dice", -scores.get("kid", scores.get("kernel_distance", 0)))
    lines = {"input": judge.inputs[..., :1].repeat(3, -1), "stain": stained, "real H&E": judge.real}
    sheet = tile_sheet({name: tiles[:PICTURED] for name, tiles in lines.items()}, [""] * min(PICTURED, len(stained)))
    save_picture(stem.with_name(f"{stem.name}-{step:06}.png"), sheet, record)
    note(f"{stem.name}, step {step}: " + ", ".join(f"{name} {value:.3g}" for name, value in scores.items()))
    return {name: value for name, value in scores.items() if math.isfinite(value)} | {
        "best": int(networks.offer(model, score))
    }
