"""The tiles of a cohort that are most like a query."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slidefree.analysis.cohort import Cohort, Paths, load_cohort, streamed
from slidefree.errors import InputError, check_choice, check_positive
from slidefree.inference.features import FeatureFile
from slidefree.intensity import MODALITIES


@dataclass(frozen=True)
class Hit:
    file: FeatureFile
    row: int
    similarity: float  # The cosine.

    def as_row(self) -> dict[str, Any]:
        x, y = self.file.coords[self.row].tolist()
        place = {"slide": self.file.name, "modality": self.file.modality, "x": x, "y": y, "size": self.file.extent}
        return place | {"similarity": round(self.similarity, 5)}


def _lengths(features: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.einsum("nd,nd->n", features, features)).clip(1e-12))


class TileIndex:
    """An exact cosine search. Load it once for many queries.

    Args:
        features: Feature files, or folders of them.
        among: "he", "fluorescence" or "all". By default the H&E tiles, if there are any.
        resident: Whether to hold the features in memory. Otherwise each search reads them from disk.

    Example:
        >>> index = TileIndex("features")
        >>> index.search(slidefree.embed(tile, model=encoder, mpp=0.5).features)[0].as_row()
    """

    def __init__(self, features: Paths, *, among: str | None = None, resident: bool = True) -> None:
        if among is not None:
            check_choice("among", among, (*MODALITIES, "all"))
        self.cohort: Cohort = load_cohort(features, resident_bytes=resident << 62)
        held = {bag.file.modality for bag in self.cohort.bags}
        self.among = among or ("he" if "he" in held else "all")
        self.bags = [bag for bag in self.cohort.bags if self.among in ("all", bag.file.modality)]
        if not self.bags:
            raise InputError(f"{self.cohort.paths[0].parent}: holds no {among} tiles. Change --among.")
        self._lengths = [_lengths(bag.read()) for bag in self.bags] if resident else None

    def search(self, query: np.ndarray, top: int = 10) -> list[Hit]:
        """The nearest to one (D,) vector, or to the mean direction of a region's (N, D), the best first."""
        check_positive(top=top)
        tiles = np.atleast_2d(np.asarray(query, np.float32))
        if not len(tiles) or tiles.shape[1:] != (self.cohort.kind.width,):
            raise InputError(f"The query has shape {np.shape(query)}, and the cohort holds {self.cohort.kind}.")
        direction = (tiles / _lengths(tiles)[:, None]).mean(0, keepdims=True)
        return heapq.nlargest(top, self._best(direction[0] / _lengths(direction), top), key=lambda hit: hit.similarity)

    def _best(self, direction: np.ndarray, top: int) -> Iterable[Hit]:
        for i, (bag, features) in enumerate(zip(self.bags, streamed(self.bags), strict=True)):
            cosines = features @ direction / (self._lengths[i] if self._lengths else _lengths(features))
            for row in np.argpartition(-cosines, min(top, len(cosines)) - 1)[:top].tolist():
                yield Hit(bag.file, row, float(cosines[row]))
