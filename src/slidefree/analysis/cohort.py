"""A cohort's feature files, and what became of every slide."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from slidefree.errors import BatchError, InputError
from slidefree.inference.features import FeatureFile, FeatureKind, open_features
from slidefree.parallel import map_ahead
from slidefree.progress import note

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
RESIDENT_BYTES = 1 << 30  # A larger cohort is read from disk each time.


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def feature_paths(source: Path) -> list[Path]:
    """A file, the files in a folder, or those of a TRIDENT job."""
    if not source.exists():
        raise InputError(f"{source}: no such file or folder. Check the path.")
    if source.is_file():
        return [source] * (source.suffix == ".h5")
    folders = [*source.glob("features_*/"), *source.glob("*px_overlap/features_*/")]
    if len(folders) > 1:
        raise InputError(f"{source}: holds several sets of features. Give one, such as {folders[0]}.")
    return sorted(path for path in (folders or [source])[0].glob("*.h5") if not path.name.startswith("."))


@dataclass(frozen=True, eq=False)
class Bag:
    """One slide's tiles."""

    file: FeatureFile
    moments: np.ndarray  # (2, D): the mean of its features, and of their squares.
    resident: np.ndarray | None

    def __len__(self) -> int:
        return len(self.file.coords)

    def read(self) -> np.ndarray:
        return self.file.read() if self.resident is None else self.resident


def streamed(bags: Iterable[Bag]) -> Iterator[np.ndarray]:
    """Each one's (N, D) features, read one ahead."""
    return map_ahead(Bag.read, bags, workers=1)


@dataclass
class Cohort:
    bags: list[Bag] = field(default_factory=list)
    left_out: dict[Path, tuple[str, str]] = field(default_factory=dict)  # Its status, and why.

    @property
    def kind(self) -> FeatureKind:
        return self.bags[0].file.kind

    @property
    def paths(self) -> list[Path]:
        return sorted([*(bag.file.path for bag in self.bags), *self.left_out])

    def leave_out(self, path: Path, status: str, reason: str) -> None:
        self.bags = [bag for bag in self.bags if bag.file.path != path]
        self.left_out[path] = status, reason
        note(f"{path.stem}: left out as {status}: {reason}")

    def accounts(self) -> list[dict[str, object]]:
        """A row for each slide: used, empty, unlabelled or failed."""
        tiles = {bag.file.path: len(bag) for bag in self.bags}
        return [
            {"slide": path.stem, "status": status, "tiles": tiles.get(path), "reason": reason}
            for path in self.paths
            for status, reason in [self.left_out.get(path, ("used", ""))]
        ]

    def raise_failures(self) -> None:
        if failed := {str(path): why for path, (status, why) in self.left_out.items() if status == "failed"}:
            raise BatchError(failed, len(self.paths))


def check_names(paths: Iterable[Path]) -> None:
    """Refuse two files that a label or an output could not tell apart."""
    seen: dict[str, Path] = {}
    for path in paths:
        if (first := seen.setdefault(path.stem.casefold(), path)) != path:
            raise InputError(f"{first} and {path} share a name. Rename one, or run them apart.")


def _scan(file: FeatureFile, keep: bool) -> Bag | InputError:
    try:
        features = file.read()
    except InputError as error:
        return error
    blocks = (block.astype(np.float64) for block in np.array_split(features, len(features) // 256 + 1))
    sums = np.sum([[block.sum(0), np.einsum("nd,nd->d", block, block)] for block in blocks], 0)
    if not np.isfinite(sums).all():
        return InputError(f"{file.path}: holds features that are not finite. Embed the slide again in fp32.")
    return Bag(file, sums / len(features), features if keep else None)


def load_cohort(sources: Paths, *, resident_bytes: int = RESIDENT_BYTES) -> Cohort:
    """Check every file once. All must come from one encoder and one size of tile."""
    cohort, files, given = Cohort(), [], as_paths(sources)
    for path in {path.resolve(): path for source in given for path in feature_paths(source)}.values():
        try:
            file = open_features(path)
        except InputError as error:
            cohort.leave_out(path, "failed", str(error))
            continue
        if len(file.coords):
            files.append(file)
        else:
            cohort.leave_out(path, "empty", "it shows no tissue.")
    for kind, _ in Counter(file.kind for file in files).most_common(1):
        if odd := next((file for file in files if not kind.matches(file.kind)), None):
            raise InputError(f"{odd.path}: holds {odd.kind}, and others hold {kind}. Embed all slides the same way.")
    keep = sum(len(file.coords) * file.kind.width * 4 for file in files) <= resident_bytes
    for file, bag in zip(files, map_ahead(lambda file: _scan(file, keep), files), strict=True):
        if isinstance(bag, InputError):
            cohort.leave_out(file.path, "failed", str(bag))
        else:
            cohort.bags.append(bag)
    if not cohort.bags:
        cohort.raise_failures()
        raise InputError(f"{', '.join(map(str, given))}: no feature file has tiles. Make them with `slidefree embed`.")
    return cohort
