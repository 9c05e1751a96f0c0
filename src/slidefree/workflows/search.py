"""`slidefree search`."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from slidefree.analysis.cohort import Paths
from slidefree.analysis.search import TileIndex
from slidefree.errors import InputError, check_positive
from slidefree.imaging import Image, ImageSource
from slidefree.imaging.image import Channels
from slidefree.imaging.readers import open_slide
from slidefree.imaging.resample import resized
from slidefree.imaging.slide_tiles import SlideTiles
from slidefree.imaging.tiling import tile_extent, tissue_tiles
from slidefree.imaging.tissue import detect_tissue, displayed
from slidefree.inference.encoder import Encoder
from slidefree.inference.features import FeatureKind, open_features
from slidefree.inference.loading import ModelSource
from slidefree.outputs import check_command, staged_folder
from slidefree.provenance import make_record
from slidefree.reports.classification import accounts_section
from slidefree.reports.pages import Section, save_figure, write_page
from slidefree.tables import write_table
from slidefree.workflows.slide_features import encoder_of
from slidefree.workflows.slide_views import SlideView, slides_by_name

Box = tuple[int, int, int, int]
QUERY_SIDE = 384


def search(
    query: ImageSource,
    *,
    in_: Paths,
    out: str | os.PathLike[str] | None = None,
    model: ModelSource | None = None,
    region: str | Sequence[int] | None = None,
    top: int = 10,
    among: str | None = None,
    slides: Paths | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
    modality: str | None = None,
    z: int | None = None,
) -> list[dict[str, object]]:
    """Find the tiles of a cohort that are most like a tile or a region. `TileIndex` serves many queries.

    Args:
        query: A tile, a slide or an array; or a slide's feature file, which needs no encoder.
        in_: The cohort's feature files, or folders of them.
        out: Folder for `matches.csv` and `report.html`.
        model: The cohort's encoder. By default it is looked for under its name.
        region: x, y, width and height in the query's pixels, as QuPath shows them. By default all its tissue.
        among: "he", "fluorescence" or "all". By default the H&E tiles, if there are any.

    Returns:
        The `slide`, `modality`, `x`, `y`, `size` and cosine `similarity` of each match, the best first.
    """
    check_positive(top=top)
    if out is not None:
        check_command(Path(out), "search", ["matches.csv", "slides.csv", "report.html"])
    images, index = slides_by_name(slides), TileIndex(in_, among=among, resident=False)
    kind = index.cohort.kind
    if isinstance(query, str | os.PathLike) and Path(query).suffix == ".h5":
        features, picture = _stored_query(Path(query), region, kind, images)
    else:
        encoder = Encoder(encoder_of(kind, model, index.bags[0].file.path.parent, "--model"))
        image = open_slide(query, axes=None, z=z, channels=channels, mpp=mpp, z_step=z_step)
        features, picture = _image_query(image, region, modality, kind, encoder)
    hits = index.search(features, top)
    rows = [hit.as_row() for hit in hits]
    if out is not None:
        with staged_folder(Path(out), make_record("search", top=top, among=index.among)) as staged:
            write_table(staged / "matches.csv", rows)
            write_table(staged / "slides.csv", index.cohort.accounts())
            tiles = {
                "{rank}. {slide}, x {x}, y {y}: {similarity:.2f}".format(rank=rank, **row): save_figure(
                    staged / f"figures/match-{rank}.png", SlideView(hit.file, images).tile(hit.row)
                )
                for rank, (hit, row) in enumerate(zip(hits, rows, strict=True), 1)
            }
            text = f"Of {sum(map(len, index.bags)):,} tiles in {len(index.bags)} slides. A similarity of 1 is the same."
            sections = [
                Section("Query", tiles={f"{len(features)} tiles": save_figure(staged / "figures/query.png", picture)}),
                Section("Most similar tiles", text, tiles=tiles),
                accounts_section(index.cohort.accounts()),
            ]
            write_page(staged / "report.html", "Similar tiles", sections)
    index.cohort.raise_failures()
    return rows


def _box(region: str | Sequence[int] | None, origin: Sequence[int], shape: tuple[int, int]) -> Box:
    """The part of the region that lies in the image, in its level-0 pixels."""
    if region is None:
        return 0, 0, shape[1], shape[0]
    try:
        parts = re.split(r"[\s,;]+", region.strip()) if isinstance(region, str) else region
        x, y, width, height = (round(float(part)) for part in parts)
    except (ValueError, OverflowError):
        raise InputError(f"--region is {region!r}. Give x, y, width and height, such as 1024,512,256,256.") from None
    corner = np.add((x, y), origin)
    start, stop = np.clip([corner, corner + (width, height)], 0, shape[::-1]).tolist()  # noqa: RUF005
    if start[0] >= stop[0] or start[1] >= stop[1]:
        raise InputError(f"--region {region} holds none of the query's {shape[1]} × {shape[0]} pixels. Check it.")
    return start[0], start[1], stop[0] - start[0], stop[1] - start[1]


def _stored_query(
    path: Path, region: str | Sequence[int] | None, kind: FeatureKind, images: dict[str, list[Path]]
) -> tuple[np.ndarray, np.ndarray]:
    file = open_features(path)
    if not kind.matches(file.kind):
        raise InputError(f"{path}: holds {file.kind}, and the cohort holds {kind}. Give the slide itself.")
    view = SlideView(file, images)
    box = np.array(_box(region, view.origin.tolist(), file.shape))
    ends = np.minimum(file.coords + file.extent, box[:2] + box[2:])
    overlap = (ends - np.maximum(file.coords, box[:2])).clip(0).prod(1)
    if not overlap.any():
        raise InputError(f"{path}: has no tissue tile there. Give another --region.")
    x, y, width, height = box.tolist()
    return file.read()[overlap >= overlap.max() / 2], view.region(x, y, width, height, QUERY_SIDE)


def _image_query(
    image: Image, region: str | Sequence[int] | None, modality: str | None, kind: FeatureKind, encoder: Encoder
) -> tuple[np.ndarray, np.ndarray]:
    assert kind.tile_size and kind.tile_mpp  # Our files have them.
    shape, extent = (image.height, image.width), tile_extent(image, kind.tile_size, kind.tile_mpp)
    x, y, width, height = _box(region, image.origin, shape)
    tissue = detect_tissue(image, modality)
    encoder.check_channels(image, tissue.modality)
    coords = whole = tissue_tiles(tissue.mask, shape, extent, min_tissue=0.1)
    if region is not None or max(shape) <= extent:  # What the user points at is taken, tissue or not.
        xs, ys = (
            start + (np.arange(count := max(1, round(length / extent))) + 0.5) * length / count - extent / 2
            for start, length in ((x, width), (y, height))
        )
        corners = np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2).round().astype(int)
        coords = corners.clip(0, np.subtract(shape[::-1], extent).clip(0))
    if not len(coords):
        raise InputError(f"{image.source}: shows no tissue. Point at some with --region, or check --modality.")
    # The window is the whole slide's, as it was for the cohort.
    sample = SlideTiles(image, tissue, whole if len(whole) else coords, extent, kind.tile_size)
    window = sample.window(encoder.processor.percentiles)
    features = np.concatenate(list(encoder.embed(replace(sample, coords=coords), window)))
    scale = min(1, QUERY_SIDE / max(width, height))
    small = resized(image, *(math.ceil(side * scale) for side in shape), fill=tissue.background)
    pixels = small.read(*(math.ceil(value * scale) for value in (y, x, height, width)), fill=tissue.background)
    return features, displayed(pixels, tissue.modality, window)
