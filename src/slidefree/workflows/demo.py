"""`slidefree demo`."""

import os
from pathlib import Path

import numpy as np
import skimage.data

from slidefree.models import BitStainerConfig, BitStainerImageProcessor, BitStainerModel
from slidefree.outputs import staged_folder
from slidefree.provenance import make_record
from slidefree.reports import pictures
from slidefree.reports.pages import Section, write_page
from slidefree.workflows.embed import embed
from slidefree.workflows.stain import stain

ENCODER = "facebook/dinov2-small"
NOMINAL_MPP = 0.5  # scikit-image does not state the pixel size of its colon image.


def demo(*, out: str | os.PathLike[str], model: str = ENCODER) -> Path:
    """Run both models on real images that scikit-image ships, and write `index.html`, whose path is returned."""
    with staged_folder(Path(out), make_record("demo", model=model)) as folder:
        write_page(folder / "index.html", "slidefree demo", [_embedding(folder, model), _staining(folder)])
    return Path(out) / "index.html"


def _embedding(folder: Path, model: str) -> Section:
    colon = skimage.data.immunohistochemistry()
    slide = embed(colon, model=model, mpp=NOMINAL_MPP, tile_size=32, out=folder / "features")
    colours = pictures.feature_colours(slide.features)
    tinted = pictures.tile_map(colon, slide.coords, colours, slide.tile_extent, colon.shape[:2])
    pictures.save_picture(folder / "embedding.png", tinted, slide.record)
    return Section(
        "Embedding",
        "Tissue is found, cut into tiles and embedded. Tiles with like features get like colours.",
        {"Encoder": model, "Tiles": str(len(slide.coords)), "Features per tile": str(slide.features.shape[1])},
        {
            "Colonic glands, immunohistochemistry (Center for Microscopy and Molecular Imaging)": colon,
            "The features' three leading principal components as colour": tinted,
        },
    )


def _staining(folder: Path) -> Section:
    cell = skimage.data.cell()
    model = BitStainerModel(BitStainerConfig(widths=(8, 16, 32, 64), num_hidden_layers=2, num_attention_heads=2))
    stain(cell, model=model, mpp=0.107, out=folder / "untrained-stain.ome.tif")
    stacked = BitStainerImageProcessor()(cell).pixel_values[0].permute(1, 2, 0).numpy()
    return Section(
        "Staining",
        "A phase image goes through the stainer into untrained-stain.ome.tif. slidefree ships no trained stainer, so "
        "that file shows the format and no H&E. `slidefree convert` makes a model from your own checkpoint.",
        pictures={
            "A cell in quantitative phase imaging (Müller and others, CC0)": np.dstack([cell] * 3),
            "What the stainer reads: flattened, scaled, and stacked with its inverse": (255 * stacked).astype(np.uint8),
        },
    )
