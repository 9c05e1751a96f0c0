"""`slidefree mil compare`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from slidefree.analysis.cohort import Cohort, Paths, as_paths, check_names, load_cohort
from slidefree.analysis.mil import Case, MilSettings, Reading, held_out_readings
from slidefree.analysis.study import Study, outcomes
from slidefree.data.labels import read_labels
from slidefree.errors import InputError, check_choice
from slidefree.imaging.image import Channels
from slidefree.inference.encoder import Encoder
from slidefree.inference.loading import ENCODER, ModelSource, load_model
from slidefree.intensity import MODALITIES
from slidefree.metrics.classification import paired_difference
from slidefree.outputs import check_command, staged_folder, write_json
from slidefree.provenance import make_record
from slidefree.reports.classification import SCORES, accounts_section, comparison_sections
from slidefree.reports.pages import write_page
from slidefree.tables import write_table
from slidefree.workflows.heatmaps import Verdict
from slidefree.workflows.slide_features import embedded_cohort

RESULTS = "metrics.json", "table.csv", "predictions.csv", "slides.csv", "report.html"


@dataclass(frozen=True, eq=False)
class Arm:
    """One encoder's features of one modality."""

    encoder: str
    modality: str
    cohort: Cohort


def mil_compare(
    inputs: Paths,
    *,
    labels: str | os.PathLike[str],
    out: str | os.PathLike[str],
    models: Sequence[ModelSource] | None = None,
    modalities: str | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
    precision: str = "auto",
    folds: int = 5,
    epochs: int = 20,
    lr: float = 1e-4,
    max_tiles: int = 1024,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """Compare encoders on the same folds: within each modality, and trained on H&E to predict the slide-free one.

    Args:
        inputs: A folder of features for each encoder and modality. The first encoder is the reference.
            With `models`, a folder of slides for each modality instead.
        models: Encoders that embed the slides into `out/features`.
        modalities: "he" or "fluorescence" for each input, joined by commas, where its files do not tell.
        channels: Of the slide-free slides, which `modalities` must then point out.

    Returns:
        The rows of `metrics.json`, each with its scores and their paired `difference` from the reference.
    """
    settings, folder = MilSettings(folds=folds, epochs=epochs, lr=lr, max_tiles=max_tiles, seed=seed), Path(out)
    check_command(folder, "mil compare", RESULTS)
    read_labels(Path(labels), ())  # A bad sheet is refused before hours of embedding.
    sources = as_paths(inputs)
    stated: list[Any] = modalities.replace(" ", "").split(",") if modalities else [None] * len(sources)
    if len(stated) != len(sources):
        raise InputError(f"--modalities names {len(stated)}, and there are {len(sources)} inputs. Give one for each.")
    for modality in filter(None, stated):
        check_choice("modalities", modality, MODALITIES)

    found = (
        [] if models else [(load_cohort(s, resident_bytes=1 << 28), m) for s, m in zip(sources, stated, strict=True)]
    )
    for model in (load_model(source, ENCODER) for source in models or []):
        identity = Encoder(model).identity[:8]
        for source, modality in zip(sources, stated, strict=True):
            options = {"mpp": mpp, "z_step": z_step, "precision": precision, "modality": modality}
            options["channels"] = None if modality == "he" else channels
            place = folder / "features" / f"{identity}-{sources.index(source) + 1}"
            found.append((embedded_cohort([source], model, place, options), modality))

    names: dict[tuple[object, ...], str] = {}
    arms = []
    for cohort, modality in found:
        kind, parent = cohort.kind, cohort.paths[0].parent
        name = kind.encoder or parent.name
        taken = sum(other.startswith(name) for other in names.values())
        key = kind.encoder_sha256 or name, kind.tile_size, kind.tile_mpp
        seen = {bag.file.modality for bag in cohort.bags}
        if len(seen) > 1 and not modality:
            raise InputError(f"{parent}: holds H&E and fluorescence. Part them, or say which with --modalities.")
        arms.append(Arm(names.setdefault(key, name + f" ({taken + 1})" * bool(taken)), modality or seen.pop(), cohort))
        if any((arm.encoder, arm.modality) == (arms[-1].encoder, arms[-1].modality) for arm in arms[:-1]):
            raise InputError(
                f"{parent}: is a second {arms[-1].modality} set of {name}. Tell them apart with --modalities."
            )
    return compare_arms(arms, Path(labels), settings, folder, "mil compare", "Encoders compared")


def _keep_shared_slides(arms: Sequence[Arm]) -> None:
    """A paired difference needs the same slides on both sides."""
    for modality in {arm.modality for arm in arms}:
        own = [arm.cohort for arm in arms if arm.modality == modality]
        shared = set.intersection(*({bag.file.name for bag in cohort.bags} for cohort in own))
        if not shared:
            raise InputError(f"{own[0].paths[0].parent}: shares no labelled slide with the other {modality} inputs.")
        for cohort in own:
            for file in [bag.file for bag in cohort.bags if bag.file.name not in shared]:
                cohort.leave_out(file.path, "unshared", "another encoder has no features of it.")


def compare_arms(
    arms: Sequence[Arm], labels: Path, settings: MilSettings, folder: Path, command: str, title: str
) -> list[dict[str, Any]]:
    cohorts = [arm.cohort for arm in arms]
    for cohort in cohorts:
        check_names(cohort.paths)
    study = Study.plan(read_labels(labels, {path.stem for c in cohorts for path in c.paths}), cohorts, settings)
    _keep_shared_slides(arms)

    rows, predictions = [], []
    references: dict[tuple[str, str], dict[Case, Reading]] = {}
    for arm in arms:
        model = study.train(study.cases(arm.cohort))
        for target in (each for each in arms if each.encoder == arm.encoder and (each is arm or arm.modality == "he")):
            if not (readings := held_out_readings(model, study.cases(target.cohort), study.folds)):
                continue
            reference = references.setdefault((arm.modality, target.modality), readings)
            (truth, ours, patients), theirs = outcomes(readings), outcomes(reference)[1]
            difference = {} if reference is readings else paired_difference(truth, ours, theirs, patients)
            head = {"encoder": arm.encoder, "trained_on": arm.modality, "tested_on": target.modality}
            rows.append(head | study.scores(readings) | {"difference": difference})
            predictions += [
                head
                | {"patient": case.patient, "fold": study.fold_of(case), "label": study.classes[case.label]}
                | Verdict(case.bag.file, reading).as_row(study.classes)
                for case, reading in readings.items()
            ]

    accounts = [
        row | {"encoder": arm.encoder, "modality": arm.modality} for arm in arms for row in arm.cohort.accounts()
    ]
    read = [bag.file.path for cohort in cohorts for bag in cohort.bags]
    with staged_folder(folder, make_record(command, inputs=[*read, labels], **asdict(settings))) as staged:
        write_json(staged / "metrics.json", {"rows": rows})
        write_table(staged / "table.csv", list(map(_flat, rows)))
        write_table(staged / "predictions.csv", predictions)
        write_table(staged / "slides.csv", accounts)
        once = {(row["slide"], row["modality"], row["status"]): row for row in accounts}
        sections = comparison_sections(staged, rows, has_patients=study.sheet.has_patients)
        write_page(
            staged / "report.html", title, [*sections, accounts_section([*once.values()], study.sheet.unmatched)]
        )
    for cohort in cohorts:
        cohort.raise_failures()
    return rows


def _flat(row: dict[str, Any]) -> dict[str, object]:
    flat = {key: row[key] for key in ("encoder", "trained_on", "tested_on", "slides", "patients")}
    for suffix, scores in (("", row), ("_difference", row["difference"])):
        for name in SCORES:
            low, high = scores.get(f"{name}_interval") or (None, None)
            flat |= {f"{name}{suffix}": scores.get(name), f"{name}{suffix}_low": low, f"{name}{suffix}_high": high}
    return flat
