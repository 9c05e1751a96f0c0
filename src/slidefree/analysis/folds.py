"""Which patients train, validate and test each network. No patient is ever on two sides."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import StratifiedKFold

from slidefree.data.labels import LabelSheet
from slidefree.data.splits import SPLITS
from slidefree.errors import InputError


@dataclass(frozen=True)
class Fold:
    train: frozenset[str]
    validation: frozenset[str]  # They choose the epoch. With none, the last is kept.
    test: frozenset[str]


def classes_of(sheet: LabelSheet, names: Sequence[str]) -> list[str]:
    """The classes of these slides, in order. Each needs two patients: one to learn from and one to score."""
    rows = [sheet.slides[name] for name in names]
    classes = sorted({row.label for row in rows}, key=str.casefold)
    if len(classes) < 2:
        example = f" Rows such as {next(iter(sheet.unmatched.values()))!r} match no slide." if sheet.unmatched else ""
        raise InputError(f"{sheet.path}: labels {len(rows)} of the slides, and they need two classes.{example}")
    for label in classes:
        if len({row.patient for row in rows if row.label == label}) < 2:
            lines = ", ".join(str(row.line) for row in rows if row.label == label)
            raise InputError(
                f"{sheet.path}, line {lines}: class {label!r} has one patient. Mend its spelling, add patients, "
                "or empty those labels."
            )
    return classes


def _stratified(strata: dict[str, str], count: int, seed: int) -> list[frozenset[str]]:
    patients = np.array(sorted(strata))
    splitter = StratifiedKFold(count, shuffle=True, random_state=seed)
    return [frozenset(patients[part].tolist()) for _, part in splitter.split(patients, [strata[p] for p in patients])]


def make_folds(sheet: LabelSheet, names: Sequence[str], count: int, seed: int) -> list[Fold]:
    """The sheet's own split, or else stratified folds, which are fewer than `count` if a class has fewer patients."""
    rows, classes = [sheet.slides[name] for name in names], classes_of(sheet, names)
    if any(row.split for row in rows):
        train, validation, test = (frozenset(row.patient for row in rows if row.split == split) for split in SPLITS)
        if not validation | test:
            raise InputError(f"{sheet.path}: every slide is in train. Mark some as test, or drop the split column.")
        if lacking := set(classes) - {row.label for row in rows if row.split == "train"}:
            raise InputError(f"{sheet.path}: no slide of class {min(lacking)!r} is in train. Move some there.")
        # Slides that are scored must not have chosen the epoch.
        return [Fold(train, validation, test) if test else Fold(train, frozenset(), validation)]

    having = {label: {row.patient for row in rows if row.label == label} for label in classes}
    # A patient with slides of several classes counts for the rarest.
    strata = {p: label for label in sorted(classes, key=lambda label: -len(having[label])) for p in having[label]}
    sizes = np.unique(list(strata.values()), return_counts=True)[1]
    if sizes.min() < 2:  # That mixing left a class one patient of its own.
        strata, sizes = dict.fromkeys(strata, ""), np.array([len(strata)])
    parts = _stratified(strata, min(count, int(sizes.min()), *map(len, having.values())), seed)
    return [Fold(frozenset(strata) - test, frozenset(), test) for test in parts]
