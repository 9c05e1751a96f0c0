"""Label sheets: which slide has which class, and whose it is."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

from slidefree.data.splits import Member, assign_splits
from slidefree.imaging import image_id
from slidefree.tables import NOTHING, Row, read_table

# A patient column under another name must not be overlooked: its patients would be on both sides of a split.
ALIASES = {
    "slide": r"(slide|wsi|image|file)_?(id|name|no|number)?",
    "label": r"label|class|diagnosis",
    "patient": r"(patient|case|subject|participant|donor|pt)s?_?(id|name|no|nr|number|code)?|pid",
}
UNLABELLED = {*NOTHING, "?"} - {"none", "null", "-"}  # `none` is a usual grade, and `-` the partner of `+`.


@dataclass(frozen=True)
class Labelled:
    label: str  # Empty if the cell is.
    patient: str
    split: str  # Empty if the sheet gives none.
    line: int


@dataclass(frozen=True)
class LabelSheet:
    path: Path
    slides: dict[str, Labelled]  # By the cohort's own names.
    unmatched: dict[int, str]  # The slide cells that name no slide of the cohort, by line.
    has_patients: bool


def _matches(cell: str, names: Collection[str]) -> list[str]:
    """The slides that a cell names: as it is, or else without folder and extension, or else in any case."""
    bare = image_id(re.sub(r"\.h5$", "", PureWindowsPath(cell).name or ".", flags=re.IGNORECASE))
    exact = next(([text] for text in (cell, bare) if text in names), None)
    return exact or [name for name in names if name.casefold() in (cell.casefold(), bare.casefold())]


def _spellings(cells: Iterable[str]) -> dict[str, str]:
    """One spelling for each value: `Tumour` is `tumour`, and `1.0` is `1`."""
    first: dict[str, str] = {}
    tidy = {
        cell: re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", " ".join(normalize("NFKC", cell).rstrip(".").split()))
        for cell in cells
    }
    return {cell: first.setdefault(text.casefold(), text) for cell, text in sorted(tidy.items(), reverse=True)}


def read_labels(path: Path, names: Collection[str]) -> LabelSheet:
    """Match a sheet with the columns `slide`, `label` and perhaps `patient` and `split` to a cohort's slides."""
    rows = read_table(path, ("slide", "label"), ALIASES)
    labels, patients = (_spellings(row[column] for row in rows) for column in ("label", "patient"))
    has_patients = any(cell.casefold() not in NOTHING for cell in patients)
    kept: dict[str, tuple[Row, str, str]] = {}
    unmatched = {}
    for row in rows:
        if len(found := _matches(row["slide"], names) if row["slide"] else []) != 1:
            unmatched[row.line] = row["slide"]
            continue
        label = "" if row["label"].casefold() in UNLABELLED else labels[row["label"]]
        if label and has_patients and row["patient"].casefold() in NOTHING:
            raise row.error("has no patient, though other rows do. Fill it in; merged cells save only their first row.")
        entry = row, label, patients[row["patient"]] if has_patients else found[0]
        first = kept.setdefault(found[0], entry)
        if (*first[1:], first[0]["split"].casefold()) != (*entry[1:], row["split"].casefold()):
            raise row.error(f"lists {found[0]} again, and differs from line {first[0].line}. Keep one of them.")

    members = [Member(patient, row["split"], f"{path}, line {row.line}") for row, _, patient in kept.values()]
    splits = assign_splits(members) if any(member.split for member in members) else [""] * len(members)
    slides = {
        name: Labelled(label, patient, split, row.line)
        for (name, (row, label, patient)), split in zip(kept.items(), splits, strict=True)
    }
    return LabelSheet(path, slides, unmatched, has_patients)
