"""`slidefree ablate stainer`."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.errors import InputError, check_positive
from slidefree.inference.image_features import INCEPTION, load_extractor
from slidefree.inference.nuclei import Segmenter
from slidefree.inference.stainer import Stainer
from slidefree.outputs import check_command, staged_file, staged_folder, write_json
from slidefree.progress import note
from slidefree.provenance import make_record
from slidefree.reports.pages import Section, save_figure, write_page
from slidefree.reports.pictures import tile_sheet
from slidefree.tables import write_table
from slidefree.training.loop import start_run
from slidefree.training.recipe import load_recipe
from slidefree.training.stainer.recipes import METHODS, RECIPES, STAGES, StainerRecipe, as_method
from slidefree.training.stainer.setup import Setup
from slidefree.training.tracking import step_seconds
from slidefree.workflows.stain_scores import PICTURED, Judge
from slidefree.workflows.train_stainer import run_recipe

TIMED_STEPS = 4


def ablate_stainer(
    *,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    recipe: str | os.PathLike[str] = "finetune",
    minutes: float | None = None,
    features: str | None = None,
    segmenter: str | None = None,
    tiles: int = 1000,
    **overrides: Any,
) -> list[dict[str, Any]]:
    """The BIT paper's table: six methods, trained for the same time and scored on the test split. It resumes.

    Args:
        minutes: Of training for each. By default what the recipe takes for the full method.
        features: As in `evaluate_realism`. By default Inception or, if its weights cannot be had, DINOv2.
        segmenter: By default Cellpose or, if its weights cannot be had, the classical one.
        tiles: Crops of each domain, on which realism is measured.
        overrides: Any field of the recipe.
    """
    check_positive(minutes=minutes, tiles=tiles - 1)
    base, folder, source = load_recipe(os.fspath(recipe), RECIPES, overrides), Path(out), Path(data)
    if base.init or not base.steps[1]:
        raise InputError("All six methods train from nothing. Drop --init, and give the second of --steps a number.")
    check_command(folder, "ablate stainer", ["table.csv", "metrics.json", "report.html"])
    phase, he, size = Setup(source, as_method(base, "full")).held_out(["test", "validation"])

    def ready(name: str) -> Segmenter:
        finder = Segmenter(name, diameter=base.diameter)
        _ = finder.files  # Fetches the weights.
        return finder

    extractor, finder = (
        _preferred(load_extractor, features, INCEPTION, "dinov2"),
        _preferred(ready, segmenter, "cellpose", "classical"),
    )
    judge = Judge(phase, he, size, tiles, extractor, finder)
    rows, lines = [], {"input": judge.inputs[:PICTURED].repeat(3, -1)}
    for method, own in _equal_time_recipes(source, folder / "runs", base, minutes).items():
        run = run_recipe(source, folder / "runs" / method, own)
        scores, stained = judge(Stainer(run))
        head = {"method": method, "steps": own.steps[1], "minutes": _minutes(run, own)}
        rows.append(head | scores | {"features": extractor[1], "segmenter": finder.name})
        lines[method] = stained[:PICTURED]
    lines["real H&E"] = judge.real[:PICTURED]

    with staged_folder(folder, make_record("ablate stainer", minutes=minutes, tiles=tiles, **base.essence())) as staged:
        known = [
            {k: None if isinstance(v, float) and not np.isfinite(v) else v for k, v in row.items()} for row in rows
        ]
        write_json(staged / "metrics.json", {"rows": known})
        write_table(staged / "table.csv", rows)
        panel = save_figure(staged / "figures/panel.png", tile_sheet(lines, [""] * len(lines["input"])))
        columns = [key for key in {key: None for row in rows for key in row} if key not in ("features", "segmenter")]
        table = [{k: f"{v:.3g}" if isinstance(v := row.get(k), float) else v for k in columns} for row in rows]
        proper = "" if extractor[1] == INCEPTION else ", so they are not FID and KID"
        text = (
            f"Distances are between {tiles} crops of each domain, on features of {extractor[1]}{proper}. Nuclei were "
            f"found by the {finder.name} segmenter, in the volumes that have fluorescence. Each method ran once."
        )
        sections = [Section("Scores", text, table=table), Section("Pictures", pictures={"The same crops": panel})]
        write_page(staged / "report.html", "Stainers compared", sections)
    return rows


def _preferred[Tool](load: Callable[[str], Tool], chosen: str | None, usual: str, stand_in: str) -> Tool:
    try:
        return load(chosen or usual)
    except InputError as error:
        if chosen:
            raise
        note(f"Using {stand_in} for {usual}, and labelling the table so, because: {error}")
        return load(stand_in)


def _minutes(run: Path, recipe: StainerRecipe) -> float:
    return sum(seconds * recipe.steps[stage - 1] for stage, seconds in step_seconds(run).items()) / 60


def _equal_time_recipes(data: Path, runs: Path, base: StainerRecipe, minutes: float | None) -> dict[str, StainerRecipe]:
    """A few timed steps decide each method's length. They are kept, so that a rerun resumes the same runs."""
    recipes, file = {method: as_method(base, method) for method in METHODS}, runs / "step-seconds.json"
    if not file.exists():
        timings = {}
        for method, recipe in recipes.items():
            trial = replace(recipe, steps=(TIMED_STEPS * bool(recipe.steps[0]), TIMED_STEPS), log_every=1)
            with tempfile.TemporaryDirectory() as scratch, start_run(Path(scratch), trial) as run:
                setup = Setup(data, trial)
                for number, stage in enumerate(STAGES[not trial.steps[0] :]):
                    run.train(
                        setup.objective(stage), make_record("timing"), lambda _: {}, first_step=number * TIMED_STEPS
                    )
                timings[method] = [step_seconds(Path(scratch)).get(stage, 0) for stage in (1, 2)]
        with staged_file(file) as staged:
            write_json(staged, timings)
    timings = json.loads(file.read_bytes())
    needed = {method: np.dot(timings[method], recipe.steps) for method, recipe in recipes.items()}
    budget = 60 * minutes if minutes else needed["full"]

    def stretched(recipe: StainerRecipe, factor: float) -> StainerRecipe:
        first, second = (max(bool(count), round(count * factor)) for count in recipe.steps)
        # Each method also gets as many chances to be at its best.
        return replace(recipe, steps=(first, second), validate_every=-(-second * base.validate_every // base.steps[1]))

    return {method: stretched(recipe, budget / needed[method]) for method, recipe in recipes.items()}
