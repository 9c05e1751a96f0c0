"""`slidefree simulate`."""

import os
from dataclasses import asdict
from pathlib import Path

from slidefree.data.simulator.cohorts import PARTS, PRESETS, Cohort
from slidefree.errors import InputError, check_choice
from slidefree.outputs import folder_is_current, staged_folder
from slidefree.progress import note
from slidefree.provenance import make_record


def simulate(
    *, out: str | os.PathLike[str], seed: int = 0, preset: str = "small", parts: str = ",".join(PARTS)
) -> Path:
    """Write simulated cohorts with their ground truth.

    Args:
        preset: "tiny", "small" or "benchmark". The benchmark's labelled cohort and test splits ignore `seed`.
        parts: Which of pairs, slides, volumes and raw to write. Each comes out the same alone as with the others.
    """
    check_choice("preset", preset, tuple(PRESETS))
    wanted = list(dict.fromkeys(part.strip() for part in parts.split(",")))
    for part in wanted:
        check_choice("parts", part, PARTS)
    if seed < 0:
        raise InputError(f"--seed is {seed}; give 0 or more.")
    record = make_record("simulate", seed=seed, preset=asdict(PRESETS[preset]), parts=wanted)
    if folder_is_current(Path(out), record):
        note(f"{out}: already done.")
        return Path(out)
    with staged_folder(Path(out), record) as folder:
        Cohort(folder, PRESETS[preset], seed, record).write(wanted)
    return Path(out)
