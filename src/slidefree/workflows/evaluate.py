"""`slidefree evaluate`."""

import os
from pathlib import Path

import numpy as np

from slidefree.data.paired_tiles import PairedTiles, pair_splits
from slidefree.errors import InputError
from slidefree.inference.encoder import Encoder
from slidefree.inference.loading import ModelSource
from slidefree.inference.pairs import embed_rows
from slidefree.metrics.alignment import alignment_scores
from slidefree.parallel import map_ahead
from slidefree.progress import progress


def embed_pairs(encoder: Encoder, tiles: PairedTiles, indices: np.ndarray, description: str | None) -> list[np.ndarray]:
    """The (N, D) H&E and slide-free features of some rows."""
    groups = np.array_split(indices, -(-len(indices) // (4 * encoder.batch_size)))
    parts = []
    with progress(description, len(indices), "pair") as advance:
        for rows in map_ahead(lambda group: [tiles.read(i) for i in group.tolist()], groups):
            parts.append([embed_rows(encoder, rows, side) for side in ("he", "sim")])
            advance(len(rows))
    return [np.concatenate(side) for side in zip(*parts, strict=True)]


def held_out_pairs(data: Path, split: str | None) -> tuple[PairedTiles, str]:
    held = pair_splits(data)
    split = split or next(name for name in ("test", "validation", "train") if name in held)
    tiles = PairedTiles.open(data, split)
    if len(tiles.paired) < 2:
        raise InputError(f"{data}: its {split} split has fewer than two pairs. Choose another with --split.")
    return tiles, split


def evaluate_alignment(
    *, model: ModelSource, data: str | os.PathLike[str], split: str | None = None, precision: str = "auto"
) -> dict[str, float | str]:
    """How well an encoder's final embeddings match registered tiles across the modalities.

    Args:
        data: A folder from `dataset_pairs`.
        split: By default the first of test, validation and train that the folder has.

    Returns:
        `recall_at_1` and `recall_at_5` of slide-free queries among all the split's H&E tiles, `reverse_recall_at_1`,
        the `domain_accuracy` of a fresh linear probe, the number of `pairs`, and the `split`.
    """
    tiles, split = held_out_pairs(Path(data), split)
    features = embed_pairs(Encoder(model, precision=precision), tiles, tiles.paired, "Embedding")
    return {**alignment_scores(*features), "split": split}
