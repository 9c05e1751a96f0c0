"""`slidefree demo`."""

import os
from pathlib import Path

import numpy as np
import skimage.data

from slidefree.hub.release import copy_model
from slidefree.imaging import open_image
from slidefree.imaging.tissue import displayed
from slidefree.outputs import check_command, staged_folder
from slidefree.provenance import make_record
from slidefree.reports import pictures
from slidefree.reports.classification import with_interval
from slidefree.reports.pages import Section, write_page
from slidefree.workflows.cluster import cluster
from slidefree.workflows.embed import embed
from slidefree.workflows.mil import mil_train
from slidefree.workflows.nuclei import evaluate_nuclei
from slidefree.workflows.simulate import simulate
from slidefree.workflows.stain import stain

MODELS = Path(__file__).parents[1] / "demo_models"
NOMINAL_MPP = 0.5  # scikit-image does not state the pixel size of its colon image.
WARNING = (
    "The two small models here were trained on simulated tissue, in minutes. They show how the commands work, and are "
    "of no use on your own slides."
)


def demo(*, out: str | os.PathLike[str]) -> Path:
    """Run both jobs end to end with the small demo models, offline. Returns the path of `index.html`."""
    folder = Path(out)
    check_command(folder, "demo", ["index.html"])
    cohort = simulate(out=folder / "simulated", parts="slides,volumes")
    sections = [Section("About", WARNING), _staining(folder, cohort), *_slides(folder, cohort), _real_image()]
    with staged_folder(folder, make_record("demo")) as staged:
        for name in ("simpler", "stainer"):
            copy_model(MODELS / name, staged / "models" / name)
        write_page(staged / "index.html", "slidefree demo", sections)
    return folder / "index.html"


def _picture(path: Path) -> np.ndarray:
    return open_image(path).plane()


def _staining(folder: Path, cohort: Path) -> Section:
    phase, real, truth = (max((cohort / part).iterdir()) for part in ("volumes/bit", "truth/he", "truth/nuclei"))
    stained = stain(phase, model=MODELS / "stainer", out=folder / "stained.ome.tif")
    scores = evaluate_nuclei(stained, truth, segmenter="classical", viewer=folder / "viewer.html", input=phase)
    facts = {"3D Dice": f"{scores['dice']:.2f}", "HD95": f"{scores['hd95_um']:.1f} µm"}
    facts["Nuclei"] = "{kept} kept, {invented} invented and {missed} missed".format(**scores)
    middle = [open_image(path).plane(open_image(path).depth // 2) for path in (phase, stained, real)]
    shown = {"Simulated phase": displayed(middle[0], "fluorescence"), "Its stain": middle[1], "The true H&E": middle[2]}
    text = "A simulated phase volume is stained, and its nuclei are checked in 3D against the true ones."
    return Section("Staining", text, facts, shown, links={"Look through the volume": "viewer.html"})


def _slides(folder: Path, cohort: Path) -> list[Section]:
    for side in ("he", "sim"):
        embed(cohort / "slides" / side, model=MODELS / "simpler", out=folder / "features" / side)
    metrics = mil_train(folder / "features/sim", labels=cohort / "labels.csv", out=folder / "classifier")
    agreement = cluster([folder / "features/he", folder / "features/sim"], out=folder / "clusters", prototypes=4)
    name = max((folder / "features/sim").glob("*.h5")).stem
    return [
        Section(
            "Slide classification",
            f"{metrics['slides']} simulated SIM slides, each scored by a model that never saw it. So few say little.",
            {"AUC, with its 95% interval": with_interval(metrics, "auc")},
            {"Evidence for tumour in red": _picture(folder / f"classifier/heatmaps/{name}/evidence-1.png")},
            links={"The full report": "classifier/report.html"},
        ),
        Section(
            "Tissue clusters",
            "The same slide in both modalities, with colours matched.",
            {"Agreement": f"{agreement['agreement']:.0%}, where chance gives {agreement['agreement_by_chance']:.0%}"},
            {
                title: _picture(folder / f"clusters/maps/{side}/{name}.png")
                for title, side in (("H&E", "he"), ("SIM", "fluorescence"))
            },
            links={"The full report": "clusters/report.html"},
        ),
    ]


def _real_image() -> Section:
    colon = skimage.data.immunohistochemistry()
    slide = embed(colon, model=MODELS / "simpler", mpp=NOMINAL_MPP, tile_size=32)
    tinted = pictures.tile_map(
        colon, slide.coords, pictures.feature_colours(slide.features), slide.tile_extent, colon.shape[:2]
    )
    shown = {
        "Colonic glands, immunohistochemistry (Center for Microscopy and Molecular Imaging)": colon,
        "The features' three leading principal components as colour": tinted,
    }
    return Section("A real image", "Tissue is found, cut into tiles and embedded.", pictures=shown)
