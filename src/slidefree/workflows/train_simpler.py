"""`slidefree train simpler`."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from slidefree.data.paired_tiles import PairedTiles, pair_splits
from slidefree.errors import InputError, check_choice
from slidefree.inference.encoder import Encoder
from slidefree.inference.pairs import scaled_tiles
from slidefree.metrics.alignment import alignment_scores, partner_ranks
from slidefree.outputs import folder_is_current, staged_folder
from slidefree.progress import note
from slidefree.provenance import Record, make_record
from slidefree.reports.pictures import save_picture, tile_sheet
from slidefree.sampling import spread
from slidefree.training.checkpoints import load_checkpoint
from slidefree.training.loop import Figures, Run, start_run
from slidefree.training.recipe import load_recipe
from slidefree.training.simpler.networks import Networks
from slidefree.training.simpler.objective import SimplerStage
from slidefree.training.simpler.recipes import RECIPES, STAGES, SimplerRecipe
from slidefree.workflows.evaluate import embed_pairs
from slidefree.workflows.runs import check_run_folder, within_memory, write_run_card

VALIDATION_PAIRS, PICTURED_PAIRS = 1024, 12


def train_simpler(
    *,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = "finetune",
    init: str | os.PathLike[str] | None = None,
    stages: str | Sequence[int] = "1,2,3,4",
    **overrides: Any,
) -> Path:
    """Train SIMPLER's stages in turn. The same call resumes a run that was stopped.

    Writes each stage's model to `out/stages/stageN`, and the last of them to `out` itself.

    Args:
        data: A folder from `dataset_pairs`.
        recipe: "paper", "finetune", "quick", "quick-classify", or a YAML file of changes to one of them.
        init: A model to start from, in place of the recipe's.
        stages: Which to run. Each starts from the latest earlier stage in `out`, or else from `init`.
        overrides: Any field of the recipe.
    """
    settings = load_recipe(os.fspath(recipe), RECIPES, overrides | ({} if init is None else {"init": os.fspath(init)}))
    wanted = [str(stage).strip() for stage in (stages.split(",") if isinstance(stages, str) else stages)]
    for stage in wanted:
        check_choice("stages", stage, tuple(map(str, STAGES)))
    folder, source = Path(out), Path(data)
    check_run_folder(folder, source, settings.init)
    pair_splits(source)  # A wrong folder is refused before anything is written.
    within_memory(partial(_train, source, folder, sorted(set(map(int, wanted)))), settings, folder)
    return folder


def _train(source: Path, folder: Path, wanted: list[int], settings: SimplerRecipe) -> None:
    with start_run(folder, settings) as run:
        with run.accelerator.local_main_process_first():  # The first fills the caches for the others.
            tiles, validation = PairedTiles.open(source, "train"), None
            with suppress(InputError):
                validation = PairedTiles.open(source, "validation") if "validation" in pair_splits(source) else None
            networks = Networks(settings, tiles)
        if validation is None or len(validation.paired) < 2:
            note(f"{source}: has no validation pairs, so the scores below are of the training pairs.")
            validation = tiles
        _run_stages(run, networks, tiles, validation, settings, wanted)


def _run_stages(
    run: Run, networks: Networks, tiles: PairedTiles, validation: PairedTiles, recipe: SimplerRecipe, wanted: list[int]
) -> None:
    # The data counts by what it was built from, and the start by its weights, so that both may be moved.
    essence: dict[str, Any] = recipe.essence() | {
        "init": None,
        "data": [tiles.rows.record[key] for key in ("inputs", "settings")],
    }
    request = make_record("train simpler", model_sha256=networks.start_sha256, **essence)
    steps = {stage: count for stage, count in zip(STAGES, recipe.steps, strict=True) if count}
    done = {stage: run.steps_done(f"stage{stage}", request) for stage in steps}
    wanted = [stage for stage in wanted if stage in steps]
    _check_order(run.folder, wanted, steps, done)
    needed = recipe.batch_size * run.accelerator.num_processes
    available = len(tiles.paired) if wanted[-1] >= 3 else len(tiles.rows)
    if available < needed:
        raise InputError(
            f"{tiles.rows.folder}: has {available} training pairs, and a batch takes {needed}. Lower --batch-size."
        )
    newest = max([wanted[-1], *(stage for stage in steps if done[stage] == steps[stage])])

    for stage in (stage for stage in steps if stage <= wanted[-1]):
        name = f"stage{stage}"
        if stage not in wanted:
            if done[stage]:
                load_checkpoint(run.checkpoint(name), networks, {})
            continue
        validate = partial(_validate, networks, validation, recipe.precision, run.folder / "validation" / name, request)
        first_step = sum(recipe.steps[: stage - 1])
        run.train(SimplerStage(networks, tiles, recipe, stage), request, validate, first_step=first_step)
        if not run.accelerator.is_main_process:
            continue
        results = {"recipe": asdict(recipe), "validation": run.log.last("validation/", stage=stage)}
        for target in [run.folder / "stages" / name, *[run.folder] * (stage == newest)]:
            if not folder_is_current(target, request | {"stage": stage}):
                with staged_folder(target, request | {"stage": stage, "results": results}) as staged:
                    networks.save(staged)
                    scored_on = "training" if validation is tiles else "validation"
                    write_run_card(staged, target, run.folder, "simpler", tiles.rows.record, results, scored_on)
    run.accelerator.wait_for_everyone()


def _check_order(folder: Path, wanted: list[int], steps: dict[int, int], done: dict[int, int]) -> None:
    """Refuse to build on a half-finished stage, or to slip a stage in under one that has begun."""
    if not wanted:
        raise InputError("--steps gives none of the chosen --stages any steps. Change either.")
    for stage in (stage for stage in steps if stage <= wanted[-1] and done[stage] < steps[stage]):
        if stage not in wanted and done[stage]:
            raise InputError(f"{folder}: stage {stage} is unfinished. Add it to --stages.")
        if stage in wanted and any(done[later] for later in steps if later > stage):
            raise InputError(f"{folder}: a stage after {stage} has begun without it. Give --out another folder.")


def _validate(networks: Networks, tiles: PairedTiles, precision: str, stem: Path, record: Record, step: int) -> Figures:
    """Score the teacher, and picture some slide-free tiles above their best H&E match and their true partner."""
    if len(tiles.paired) < 2:
        return {}
    chosen = tiles.paired[spread(len(tiles.paired), VALIDATION_PAIRS)]
    encoder = Encoder(networks.encoder(), precision=precision, processor=networks.processor)
    he, sim = embed_pairs(encoder, tiles, chosen, None)
    scores, (ranks, best) = alignment_scores(he, sim), partner_ranks(sim, he)
    shown = spread(len(chosen), PICTURED_PAIRS)
    lines = {"slide-free": ("sim", shown), "best match": ("he", best[shown]), "partner": ("he", shown)}
    sheet = {
        label: scaled_tiles([tiles.read(i) for i in chosen[picks].tolist()], side, networks.processor)
        .permute(0, 2, 3, 1)
        .numpy()
        for label, (side, picks) in lines.items()
    }
    save_picture(
        stem.with_name(f"{stem.name}-{step:06}.png"),
        tile_sheet(sheet, [f"rank {rank}" for rank in ranks[shown]]),
        record,
    )
    note(f"{stem.name}, step {step}: " + ", ".join(f"{name} {value:.3g}" for name, value in scores.items()))
    return scores
