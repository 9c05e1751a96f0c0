"""`slidefree mil train` and `mil predict`."""

import os
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from slidefree.analysis.cohort import Cohort, Paths, as_paths, check_names, feature_paths, load_cohort, streamed
from slidefree.analysis.mil import MilSettings, held_out_readings, read_slide
from slidefree.analysis.study import Study, outcomes
from slidefree.data.labels import read_labels
from slidefree.errors import InputError
from slidefree.hub.cards import CARD, ModelFacts, model_card, write_card
from slidefree.imaging.image import Channels
from slidefree.inference.features import FeatureKind
from slidefree.inference.loading import CLASSIFIER, ModelSource, load_model, model_sha256, quiet_transformers
from slidefree.outputs import check_command, staged_folder, write_json
from slidefree.progress import note
from slidefree.provenance import make_record
from slidefree.reports.classification import SCORES, accounts_section, score_section, with_interval
from slidefree.reports.pages import Section, write_page
from slidefree.tables import write_table
from slidefree.workflows.heatmaps import Verdict, heatmap_sections
from slidefree.workflows.slide_features import embedded_cohort, encoder_of
from slidefree.workflows.slide_views import slides_by_name

RESULTS = "predictions.csv", "slides.csv", "report.html"


def mil_train(
    features: Paths,
    *,
    labels: str | os.PathLike[str],
    out: str | os.PathLike[str],
    slides: Paths | None = None,
    folds: int = 5,
    epochs: int = 20,
    lr: float = 1e-4,
    max_tiles: int = 1024,
    seed: int = 0,
    heatmaps: bool = True,
) -> dict[str, Any]:
    """Train a slide classifier, and score it on patients that it did not see.

    Args:
        features: Feature files of ours or TRIDENT's, or folders of them.
        labels: A table with the columns `slide` and `label`, and perhaps `patient` and `split`.
        out: Becomes a model folder, with `metrics.json`, `predictions.csv`, `report.html` and the heatmaps.
        slides: The slides' folders, for the pictures, if they have moved since `embed`.
        folds: Of the cross-validation, unless the table gives a split.
        max_tiles: A training step sees at most so many of a slide's tiles. Scoring sees all.

    Returns:
        What `metrics.json` holds.

    Raises:
        BatchError: Some files could not be read. The results, without them, are written.
    """
    settings, folder = MilSettings(folds=folds, epochs=epochs, lr=lr, max_tiles=max_tiles, seed=seed), Path(out)
    check_command(folder, "mil train", [*RESULTS, "metrics.json", "config.json", "model.safetensors", CARD])
    images, cohort = slides_by_name(slides), load_cohort(features)
    check_names(cohort.paths)
    study = Study.plan(read_labels(Path(labels), {path.stem for path in cohort.paths}), [cohort], settings)
    model = study.train(cases := study.cases(cohort))
    readings = held_out_readings(model, cases, study.folds)
    metrics = study.scores(readings) | {"features": str(cohort.kind)}

    verdicts = [Verdict(case.bag.file, reading, case.label) for case, reading in readings.items()]
    rows = [
        {"slide": "", "patient": case.patient, "fold": study.fold_of(case), "label": study.classes[case.label]}
        | verdict.as_row(study.classes)
        for case, verdict in zip(readings, verdicts, strict=True)
    ]
    record = make_record("mil train", inputs=[*cohort.paths, Path(labels)], **asdict(settings))
    with staged_folder(folder, record) as staged:
        with quiet_transformers():
            model.save_pretrained(staged)
        write_card(staged, _card(metrics, settings), folder)
        write_json(staged / "metrics.json", metrics)
        write_table(staged / "predictions.csv", rows)
        write_table(staged / "slides.csv", cohort.accounts())
        summary = [
            score_section(staged, metrics, *outcomes(readings)[:2], has_patients=study.sheet.has_patients),
            accounts_section(cohort.accounts(), study.sheet.unmatched),
        ]
        maps = heatmap_sections(staged, verdicts, study.classes, images) if heatmaps else ()
        write_page(staged / "report.html", "Slide classification", chain(summary, maps))
    cohort.raise_failures()
    return metrics


def _card(metrics: dict[str, Any], settings: MilSettings) -> str:
    data = {"Classes": ", ".join(metrics["classes"]), "Features": metrics["features"]}
    data |= {"Held-out slides": metrics["slides"], "Their patients": metrics["patients"]}
    data |= {f"{title}, with its 95% interval": with_interval(metrics, name) for name, title in SCORES.items()}
    scores = {name: metrics[name] for name in SCORES if metrics[name] is not None}
    return model_card(
        ModelFacts(kind="classifier", data=data, recipe=asdict(settings), scores=scores, scored_on="held-out")
    )


def mil_predict(
    inputs: Paths,
    *,
    model: ModelSource,
    out: str | os.PathLike[str],
    encoder: ModelSource | None = None,
    slides: Paths | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
    modality: str | None = None,
    z: int | None = None,
    precision: str = "auto",
    heatmaps: bool = True,
) -> list[dict[str, object]]:
    """Classify slides.

    Args:
        inputs: Feature files or slides, or folders of either. Slides are embedded into `out/features`, as the
            training slides were.
        model: A folder from `mil_train`.
        encoder: For slides: the one that made the training features. By default it is looked for under its name.

    Returns:
        The rows of `predictions.csv`.
    """
    folder = Path(out)
    check_command(folder, "mil predict", RESULTS)
    images, classifier = slides_by_name(slides), load_model(model, CLASSIFIER)
    expected, name = classifier.config.features or {}, classifier.name_or_path or "the model"
    if not expected:
        raise InputError(f"{name}: does not say which features it takes. Give a model from `slidefree mil train`.")
    kind, classes = FeatureKind(**expected["kind"]), [label for _, label in sorted(classifier.config.id2label.items())]

    files = [path for path in as_paths(inputs) if feature_paths(path)]
    if raw := [path for path in as_paths(inputs) if path not in files]:
        given = {"mpp": mpp, "z_step": z_step, "channels": channels, "modality": modality, "z": z}
        options = expected["tiling"] | {key: value for key, value in given.items() if value is not None}
        options |= {"tile_size": kind.tile_size, "tile_mpp": kind.tile_mpp, "precision": precision}
        cohort = embedded_cohort(raw, encoder_of(kind, encoder, name), folder / "features", options, files)
    else:
        cohort = load_cohort(files)
    check_names(cohort.paths)
    _check_features(cohort, kind, expected["modalities"], name)

    bags = zip(cohort.bags, streamed(cohort.bags), strict=True)
    verdicts = [Verdict(bag.file, read_slide(classifier, features)) for bag, features in bags]
    rows = [verdict.as_row(classes) for verdict in verdicts]
    read = [bag.file.path for bag in cohort.bags]
    with staged_folder(
        folder, make_record("mil predict", inputs=read, model_sha256=model_sha256(classifier))
    ) as staged:
        write_table(staged / "predictions.csv", rows)
        write_table(staged / "slides.csv", cohort.accounts())
        table = [{key: f"{v:.3f}" if isinstance(v, float) else v for key, v in row.items()} for row in rows]
        summary = [Section("Predictions", table=table), accounts_section(cohort.accounts())]
        maps = heatmap_sections(staged, verdicts, classes, images) if heatmaps else ()
        write_page(staged / "report.html", "Slide predictions", chain(summary, maps))
    cohort.raise_failures()
    return rows


def _check_features(cohort: Cohort, kind: FeatureKind, modalities: list[str], model: str) -> None:
    if not kind.matches(cohort.kind):
        raise InputError(
            f"{cohort.bags[0].file.path}: holds {cohort.kind}, and {model} was trained on {kind}. "
            "Give the slides themselves, or embed them with that encoder."
        )
    for other in {bag.file.modality for bag in cohort.bags} - set(modalities):
        note(f"{model}: never saw {other} slides. `slidefree mil compare` measures how well it carries over.")
