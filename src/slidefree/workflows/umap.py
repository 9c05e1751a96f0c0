"""`slidefree umap`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slidefree.errors import InputError, check_positive, check_seed, require
from slidefree.inference.encoder import Encoder
from slidefree.metrics.alignment import alignment_scores
from slidefree.outputs import check_command, staged_folder, write_json
from slidefree.provenance import make_record
from slidefree.reports.charts import scatter_chart
from slidefree.reports.pages import Section, save_figure, write_page
from slidefree.sampling import spread
from slidefree.tables import write_table
from slidefree.workflows.evaluate import embed_pairs, held_out_pairs

SIDES, NEIGHBOURS = ("H&E", "slide-free"), 15
SETTINGS = {"metric": "cosine", "n_jobs": 1, "compatibility_layout": True}


def umap(
    *,
    models: Sequence[str | os.PathLike[str]],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    split: str | None = None,
    pairs: int = 1000,
    precision: str = "auto",
    seed: int = 0,
) -> list[dict[str, Any]]:
    """Picture how the two modalities' embeddings mix, with the figures of `evaluate_alignment` beside each map.

    Args:
        models: Encoders. The folder of a training run stands for each of its stages.
        data: A folder from `dataset_pairs`.
        split: By default the first of test, validation and train that the folder has.
        pairs: At most so many, spread over the split.
    """
    check_positive(pairs=pairs)
    check_seed(seed)
    folder = Path(out)
    check_command(folder, "umap", ["report.html", "metrics.json", "points.csv"])
    tiles, split = held_out_pairs(Path(data), split)
    chosen = tiles.paired[spread(len(tiles.paired), pairs)]
    if len(chosen) < 3:
        raise InputError(f"{data}: a map needs three pairs or more. Raise --pairs, or choose another --split.")
    library = require("umap", package="umap-learn", purpose="slidefree umap")
    places = [{key: tiles.rows[i][key] for key in ("slide", "x", "y")} for i in chosen.tolist()]
    given: Sequence[Any] = [models] if isinstance(models, str | os.PathLike) else models
    rows: list[dict[str, Any]] = []
    points, pictures = [], {}
    with staged_folder(folder, make_record("umap", split=split, pairs=pairs, seed=seed)) as staged:
        for source in (stage for model in given for stage in sorted(Path(model).glob("stages/stage?")) or [model]):
            encoder = Encoder(source, precision=precision)
            name, sides = f"{len(rows) + 1}. {encoder.short_name}", embed_pairs(encoder, tiles, chosen, "Embedding")
            reducer = library.UMAP(min(NEIGHBOURS, 2 * len(chosen) - 1), random_state=seed, **SETTINGS)
            flat = dict(zip(SIDES, np.split(reducer.fit_transform(np.concatenate(sides)), 2), strict=True))
            rows.append({"model": name} | alignment_scores(*sides))
            pictures[name] = save_figure(staged / f"figures/umap-{len(rows)}.png", scatter_chart(flat))
            points += [
                {"model": name, "modality": side, **place, "umap_1": u, "umap_2": v}
                for side, own in flat.items()
                for place, (u, v) in zip(places, own.tolist(), strict=True)
            ]
        write_json(staged / "metrics.json", {"rows": rows})
        write_table(staged / "points.csv", points)
        titles = {"recall_at_1": "Recall@1", "recall_at_5": "Recall@5", "domain_accuracy": "Modality probe"}
        table = [{"Model": row["model"]} | {title: f"{row[key]:.2f}" for key, title in titles.items()} for row in rows]
        text = (
            f"Each dot is a tile, of {len(chosen)} registered pairs in the {split} split. Two islands mean that the "
            "encoder tells the microscopes apart. Distances on such a map mean little, so go by the table: recall is "
            "how often a slide-free tile finds its own H&E, and the probe scores 0.5 where the modalities mix fully."
        )
        write_page(staged / "report.html", "Embeddings by modality", [Section("Maps", text, {}, pictures, table)])
    return rows
