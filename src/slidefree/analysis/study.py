"""A labelled cohort, cross-validated."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from slidefree.analysis.cohort import Cohort
from slidefree.analysis.folds import Fold, classes_of, make_folds
from slidefree.analysis.mil import Case, MilSettings, Reading, train_members
from slidefree.data.labels import LabelSheet
from slidefree.errors import InputError
from slidefree.metrics.classification import classification_scores
from slidefree.models import AttentionMilConfig, AttentionMilModel
from slidefree.progress import note

TILING = "channels", "min_tissue", "z", "axes"  # The settings of `embed` that `predict` repeats.


@dataclass(frozen=True)
class Study:
    """The classes and the folds, which all the encoders and modalities of a comparison share."""

    sheet: LabelSheet
    classes: list[str]
    folds: list[Fold]
    settings: MilSettings

    @classmethod
    def plan(cls, sheet: LabelSheet, cohorts: Sequence[Cohort], settings: MilSettings) -> "Study":
        """The cohorts lose their unlabelled slides."""
        for line, cell in sheet.unmatched.items():
            note(f"{sheet.path}, line {line}: {cell!r} matches no slide.")
        for cohort in cohorts:
            for file in [bag.file for bag in cohort.bags]:
                if (row := sheet.slides.get(file.name)) is None or not row.label:
                    reason = f"line {row.line} of the sheet gives no label." if row else "the sheet does not list it."
                    cohort.leave_out(file.path, "unlabelled", reason)
        names = sorted({bag.file.name for cohort in cohorts for bag in cohort.bags})
        return cls(sheet, classes_of(sheet, names), make_folds(sheet, names, settings.folds, settings.seed), settings)

    @property
    def held_out_by(self) -> str:
        return f"{len(self.folds)} folds, by patient" if len(self.folds) > 1 else "the sheet's split"

    def cases(self, cohort: Cohort) -> list[Case]:
        rows = [(bag, self.sheet.slides[bag.file.name]) for bag in cohort.bags]
        return [Case(bag, self.classes.index(row.label), row.patient) for bag, row in rows]

    def train(self, cases: Sequence[Case]) -> AttentionMilModel:
        file = cases[0].bag.file
        for fold in self.folds:
            if lacking := set(range(len(self.classes))) - {case.label for case in cases if case.patient in fold.train}:
                raise InputError(
                    f"{file.path.parent}: a fold has no slide of class {self.classes[min(lacking)]!r} to learn from. "
                    "Add patients of that class."
                )
        tiling = {name: file.record["settings"].get(name) for name in TILING} if file.record else {}
        config = AttentionMilConfig(
            feature_size=file.kind.width,
            id2label=dict(enumerate(self.classes)),
            label2id={name: i for i, name in enumerate(self.classes)},
            features={
                "kind": asdict(file.kind),
                "tiling": tiling,
                "modalities": sorted({case.bag.file.modality for case in cases}),
            },
        )
        return train_members(config, cases, self.folds, self.settings)

    def fold_of(self, case: Case) -> int:
        """From 1."""
        return next(number for number, fold in enumerate(self.folds, 1) if case.patient in fold.test)

    def scores(self, readings: dict[Case, Reading]) -> dict[str, Any]:
        scores = classification_scores(*outcomes(readings), seed=self.settings.seed)
        return scores | {"classes": self.classes, "held_out_by": self.held_out_by}


def outcomes(readings: dict[Case, Reading]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The labels, the probabilities and the patients, in the order of the slides' names."""
    cases = sorted(readings, key=lambda case: case.bag.file.name)
    probabilities = np.array([readings[case].probabilities for case in cases])
    return np.array([case.label for case in cases]), probabilities, [case.patient for case in cases]
