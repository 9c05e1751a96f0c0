"""`slidefree cluster`."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from sklearn.metrics import pairwise_distances_argmin

from slidefree.analysis.cohort import Paths, as_paths, check_names, load_cohort
from slidefree.analysis.prototypes import (
    Sample,
    TissueFeatures,
    fit_prototypes,
    map_em,
    matched,
    medoids,
    sample_cohort,
)
from slidefree.errors import check_positive, check_seed
from slidefree.inference.features import FeatureFile
from slidefree.intensity import MODALITIES
from slidefree.outputs import check_command, check_not_input, staged_folder, write_json
from slidefree.progress import progress
from slidefree.provenance import make_record
from slidefree.reports import charts, geojson
from slidefree.reports.classification import accounts_section
from slidefree.reports.pages import Section, save_figure, write_page
from slidefree.reports.pictures import tile_sheet
from slidefree.tables import write_table
from slidefree.workflows.heatmaps import PICTURED_SLIDES, UNFOLDED_SLIDES
from slidefree.workflows.slide_views import SlideView, slides_by_name

EXAMPLES = 6
WHOLE = 0.9  # Examples have so much tissue, if their cluster has enough such tiles.


@dataclass
class _Group:
    """The slides of one modality."""

    modality: str
    slides: TissueFeatures
    sample: Sample
    prototypes: np.ndarray


def cluster(
    features: Paths,
    *,
    out: str | os.PathLike[str],
    prototypes: int = 8,
    slides: Paths | None = None,
    em_steps: int = 1,
    fill_edges: bool = True,
    seed: int = 0,
) -> dict[str, Any]:
    """Sort a cohort's tiles into kinds of tissue, for each modality, and map them.

    Args:
        features: Feature files of one encoder, or folders of them. They may hold both modalities.
        prototypes: How many clusters.
        slides: The slides' folders, for the pictures, if they have moved since `embed`.
        em_steps: Of each slide's own mixture. With one, as in PANTHER, a tile joins its nearest prototype.
        fill_edges: Judge a tile at the tissue's edge by the tissue in and around it, and not by its glass.

    Returns:
        What `metrics.json` holds: each modality's `shares` of tiles and, with two, their `agreement`.
    """
    check_positive(prototypes=prototypes, em_steps=em_steps)
    check_seed(seed)
    folder = Path(out)
    check_command(folder, "cluster", ["report.html", "metrics.json", "slides.csv", "proportions.csv", "clusters.h5"])
    check_not_input(folder, as_paths(features))
    images, cohort, groups = slides_by_name(slides), load_cohort(features), []
    for modality in MODALITIES:
        if bags := [bag for bag in cohort.bags if bag.file.modality == modality]:
            check_names([bag.file.path for bag in bags])
            tissue = TissueFeatures(bags).filled() if fill_edges else TissueFeatures(bags)
            sample = sample_cohort(tissue, seed)
            groups.append(_Group(modality, tissue, sample, fit_prototypes(sample, prototypes, seed)))
    metrics: dict[str, Any] = {"prototypes": prototypes, "features": str(cohort.kind)}
    if len(groups) == 2:
        groups[1].prototypes, scores = matched([g.prototypes for g in groups], [g.sample.features for g in groups])
        metrics |= scores

    read = [bag.file.path for bag in cohort.bags]
    record = make_record(
        "cluster", inputs=read, prototypes=prototypes, em_steps=em_steps, fill_edges=fill_edges, seed=seed
    )
    with staged_folder(folder, record) as staged:
        assignments = _fit_slides(staged / "clusters.h5", groups, em_steps)
        counts = {file: np.bincount(own, minlength=prototypes) for file, own in assignments.items()}
        totals = {group.modality: sum(counts[bag.file] for bag in group.slides.bags) for group in groups}
        metrics["shares"] = {modality: (total / np.sum(total)).tolist() for modality, total in totals.items()}
        write_json(staged / "metrics.json", metrics)
        write_table(staged / "slides.csv", cohort.accounts())
        rows = [
            {"slide": file.name, "modality": file.modality}
            | {f"cluster_{c}": share for c, share in enumerate((own / own.sum()).tolist(), 1)}
            for file, own in counts.items()
        ]
        write_table(staged / "proportions.csv", rows)
        sections = [_summary(staged, metrics), _examples(staged, groups, images, seed)]
        sections.append(accounts_section(cohort.accounts()))
        maps = _maps(staged, assignments, charts.palette(prototypes), images)
        write_page(staged / "report.html", "Tissue clusters", chain(sections, maps))
    cohort.raise_failures()
    return metrics


def _fit_slides(path: Path, groups: list[_Group], steps: int) -> dict[FeatureFile, np.ndarray]:
    assignments = {}
    with path.open("w+b") as handle, h5py.File(handle, "w") as stored:
        for group in groups:
            stored[f"{group.modality}/prototypes"] = group.prototypes
            for file, features in group.slides:
                mixture = map_em(features, group.prototypes, steps=steps)
                assignments[file] = mixture.assignments
                slide = stored.create_group(f"{group.modality}/slides/{file.name}")
                slide.update(embedding=mixture.embedding, coords=file.coords, clusters=mixture.assignments + 1)
    return assignments


def _summary(folder: Path, metrics: dict[str, Any]) -> Section:
    facts = {"Features": metrics["features"]}
    if "agreement" in metrics:
        facts["Agreement of the modalities"] = (
            f"{metrics['agreement']:.0%} of tiles keep their cluster under the other modality's prototypes; "
            f"chance would give {metrics['agreement_by_chance']:.0%}"
        )
    shares = {modality: np.array(own) for modality, own in metrics["shares"].items()}
    chart = save_figure(
        folder / "figures/shares.png", charts.share_chart(shares, charts.palette(metrics["prototypes"]))
    )
    text = "Tiles that look alike to the encoder share a number and a colour on every slide. Nobody named the clusters."
    return Section("Clusters", text, facts, {"Each cluster's colour and share": chart})


def _examples(folder: Path, groups: list[_Group], images: dict[str, list[Path]], seed: int) -> Section:
    views: dict[FeatureFile, SlideView] = {}
    nearest = [pairwise_distances_argmin(group.sample.features, group.prototypes) for group in groups]
    pictures = {}
    for c, colour in enumerate(charts.palette(len(groups[0].prototypes))):
        lines = {}
        for group, own in zip(groups, nearest, strict=True):
            members, tiles = np.flatnonzero(own == c), np.full((EXAMPLES, 128, 128, 3), 255, np.uint8)
            whole = [i for i in members for file, row in [group.sample.origins[i]] if file.tissue[row] >= WHOLE]
            members = np.array(whole) if len(whole) >= EXAMPLES else members
            for place, i in enumerate(members[medoids(group.sample.features[members], EXAMPLES, seed)]):
                file, row = group.sample.origins[i]
                tiles[place] = views.setdefault(file, SlideView(file, images)).tile(row, 128)
            lines[group.modality] = tiles
        sheet = tile_sheet(lines, [""] * EXAMPLES)
        sheet[-22:-6] = colour
        pictures[f"Cluster {c + 1}"] = save_figure(folder / f"figures/cluster-{c + 1}.png", sheet)
    return Section("Examples", "Real tiles that between them stand best for each cluster.", pictures=pictures)


def _maps(
    folder: Path, assignments: dict[FeatureFile, np.ndarray], colours: np.ndarray, images: dict[str, list[Path]]
) -> Iterator[Section]:
    with progress("Maps", len(assignments), "slide") as advance:
        for place, file in enumerate(sorted(assignments, key=lambda file: file.name)):
            view, own = SlideView(file, images), assignments[file]
            stem = folder / "maps" / file.modality / file.name
            painted = save_figure(Path(f"{stem}.png"), view.painted(colours[own]))
            corners, names = file.coords - view.origin, [f"Cluster {c + 1}" for c in own.tolist()]
            geojson.write_tiles(
                Path(f"{stem}.geojson"), corners, file.extent, colours[own], {"cluster": own + 1}, names
            )
            advance(1)
            if place < PICTURED_SLIDES:
                pictures = {"Slide": view.overview, "Clusters": painted}
                yield Section(f"{file.name} ({file.modality})", pictures=pictures, folded=place >= UNFOLDED_SLIDES)
