"""Each slide's maps as PNG and GeoJSON, and as its part of a report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from slidefree.analysis.mil import Reading
from slidefree.inference.features import FeatureFile
from slidefree.parallel import map_ahead
from slidefree.progress import progress
from slidefree.reports import charts, geojson
from slidefree.reports.pages import Section, save_figure
from slidefree.reports.pictures import tile_sheet
from slidefree.workflows.slide_views import SlideView

EVIDENCE_LIMIT = 5.0  # The log odds at both ends of the colours. Fixed, so that all slides and runs share a scale.
TOP_TILES, PICTURED_SLIDES, UNFOLDED_SLIDES = 6, 100, 4


@dataclass(frozen=True)
class Verdict:
    file: FeatureFile
    reading: Reading
    label: int | None = None

    @property
    def predicted(self) -> int:
        return int(self.reading.probabilities.argmax())

    def as_row(self, classes: Sequence[str]) -> dict[str, object]:
        row = {"slide": self.file.name, "predicted": classes[self.predicted]}
        return row | {f"p_{name}": p for name, p in zip(classes, self.reading.probabilities.tolist(), strict=True)}


def _draw(folder: Path, verdict: Verdict, classes: Sequence[str], slides: dict[str, list[Path]]) -> Section:
    file, reading, view = verdict.file, verdict.reading, SlideView(verdict.file, slides)
    own, binary = folder / "heatmaps" / file.name, len(classes) == 2
    colours = charts.graded(0.5 + reading.evidence / (2 * EVIDENCE_LIMIT))
    pictures = {"Slide": view.overview}
    for c in range(binary, len(classes)):  # The evidence for one of two classes is that against the other.
        caption = f"Evidence for {classes[c]} in red, and {f'for {classes[0]}' if binary else 'against it'} in blue"
        pictures[caption] = save_figure(own / f"evidence-{c}.png", view.painted(colours[:, c]))
    ranks = (rankdata(reading.attention) - 0.5) / len(reading.attention)
    pictures["Attention, ranked within this slide"] = save_figure(
        own / "attention.png", view.painted(charts.graded(ranks))
    )
    measurements = {f"evidence {name}": column for name, column in zip(classes, reading.evidence.T, strict=True)}
    measurements |= {"attention": reading.attention * len(ranks), "attention rank": ranks}
    shown = colours[:, 1 if binary else verdict.predicted]
    geojson.write_tiles(own / "tiles.geojson", file.coords - view.origin, file.extent, shown, measurements)

    evidence = reading.evidence[:, verdict.predicted]
    top = np.argsort(-evidence, kind="stable")[:TOP_TILES].tolist()
    tiles = {"{:+.1f} at x {}, y {}".format(evidence[i], *(file.coords[i] - view.origin)): view.tile(i) for i in top}
    sheet = tile_sheet({"top tiles": np.array(list(tiles.values()))}, [caption.split()[0] for caption in tiles], 192)
    save_figure(own / "top-tiles.png", sheet)
    title = f"{file.name}: {classes[verdict.predicted]} ({reading.probabilities.max():.0%})"
    if verdict.label is not None:
        title += ", as labelled" if verdict.label == verdict.predicted else f", but labelled {classes[verdict.label]}"
    text = f"Below the maps are the tiles with the most evidence for {classes[verdict.predicted]}."
    return Section(title, text, pictures=pictures, tiles=tiles)


def heatmap_sections(
    folder: Path, verdicts: Sequence[Verdict], classes: Sequence[str], slides: dict[str, list[Path]]
) -> Iterator[Section]:
    """Write every slide's maps under `folder`, and give the sections of those that most need a look."""
    ticks = {0.0: f"−{EVIDENCE_LIMIT:g}", 0.5: "0", 1.0: f"+{EVIDENCE_LIMIT:g}"}
    key = save_figure(folder / "figures/evidence-key.png", charts.colour_key(ticks, "Evidence, in log odds"))
    text = (
        "Evidence is what a tile says by itself, faded where the model pays it little heed, on one scale for all "
        "slides. Attention only shows where the model looked: every slide is red somewhere. Wrong and doubtful "
        f"slides come first. Up to {PICTURED_SLIDES} are shown here, and the folder heatmaps has all."
    )
    yield Section("Maps", text, pictures={"The colours of evidence": key})
    order = sorted(verdicts, key=lambda v: v.reading.probabilities[v.predicted if v.label is None else v.label])
    with progress("Heatmaps", len(order), "slide") as advance:
        for place, section in enumerate(map_ahead(lambda verdict: _draw(folder, verdict, classes, slides), order)):
            advance(1)
            if place < PICTURED_SLIDES:
                yield replace(section, folded=place >= UNFOLDED_SLIDES)
