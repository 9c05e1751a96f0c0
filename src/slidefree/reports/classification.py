"""The parts of a page that say how well slides were classified."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.reports import charts
from slidefree.reports.pages import Section, save_figure

SCORES = {"auc": "AUC", "accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
INTERVALS = "Brackets hold 95% intervals, from resampling whole patients. They leave out the luck of training itself."


def with_interval(scores: Mapping[str, Any], name: str, sign: str = "") -> str:
    if scores.get(name) is None:
        return "–"
    low, high = scores[f"{name}_interval"]
    return f"{scores[name]:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def score_section(
    folder: Path, metrics: Mapping[str, Any], labels: np.ndarray, probabilities: np.ndarray, *, has_patients: bool
) -> Section:
    classes, right = metrics["classes"], int(np.trace(metrics["confusion_matrix"]))
    facts = {"Right": f"{right} of {metrics['slides']} slides, from {metrics['patients']} patients"}
    facts |= {title: with_interval(metrics, name) for name, title in SCORES.items()}
    facts |= {"Held out by": metrics["held_out_by"], "Features": metrics["features"]}
    curves = {name: (labels == c, probabilities[:, c]) for c, name in enumerate(classes) if c or len(classes) > 2}
    pictures = {
        "Slides by label and prediction": save_figure(
            folder / "figures/confusion.png", charts.confusion_chart(metrics["confusion_matrix"], classes)
        ),
        "ROC curve": save_figure(folder / "figures/roc.png", charts.roc_chart(curves)),
    }
    return Section("Result", f"{held_out_text(has_patients)} {INTERVALS}", facts, pictures)


def held_out_text(has_patients: bool) -> str:
    if has_patients:
        return "Each slide was scored by a model that never saw its patient."
    return (
        "The sheet names no patients, so each slide counts as one. If some share a patient, these scores are too "
        "high: add a patient column."
    )


def accounts_section(accounts: Sequence[Mapping[str, object]], unmatched: Mapping[int, str] | None = None) -> Section:
    """What became of every slide, and of the sheet's rows that name none."""
    statuses = [str(row["status"]) for row in accounts]
    facts = {status.capitalize(): str(statuses.count(status)) for status in sorted(set(statuses), reverse=True)}
    rows = [{key: row[key] for key in ("slide", "status", "reason")} for row in accounts if row["status"] != "used"]
    rows += [
        {"slide": cell, "status": "no features", "reason": f"line {line} of the sheet matches no slide."}
        for line, cell in (unmatched or {}).items()
    ]
    return Section("Slides", facts=facts, table=rows)


def comparison_sections(folder: Path, rows: Sequence[Mapping[str, Any]], *, has_patients: bool) -> list[Section]:
    """A table and a chart for each pair of training and test modality, then the confusion matrices."""
    sections = [Section("Method", f"{held_out_text(has_patients)} All encoders had the same folds. {INTERVALS}")]
    for pair in dict.fromkeys((row["trained_on"], row["tested_on"]) for row in rows):
        own = [row for row in rows if (row["trained_on"], row["tested_on"]) == pair]
        table = [
            {"Encoder": row["encoder"]}
            | {title: with_interval(row, name) for name, title in SCORES.items()}
            | {"AUC less the first row's": with_interval(row["difference"], "auc", "+")}
            for row in own
        ]
        stem = folder / "figures" / "-to-".join(pair)
        points = {row["encoder"]: (row["auc"], row["auc_interval"]) for row in own if row["auc"] is not None}
        pictures = {"AUC": save_figure(stem / "auc.png", charts.interval_chart(points, "AUC"))} if points else {}
        for number, row in enumerate(own, 1):
            chart = charts.confusion_chart(row["confusion_matrix"], row["classes"])
            pictures[f"{number}. {row['encoder']}"] = save_figure(stem / f"confusion-{number}.png", chart)
        text = f"{own[0]['slides']} slides of {own[0]['patients']} patients. "
        text += "A difference whose interval spans zero may be chance."
        sections.append(Section("Trained on {}, tested on {}".format(*pair), text, pictures=pictures, table=table))
    return sections
