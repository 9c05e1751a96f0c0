"""The simulator's benchmark volumes as datasets, and a stainer's scores on them."""

import shutil
from pathlib import Path

import numpy as np

import slidefree
from slidefree.tables import read_table

SCORES = "dice", "hd95_um", "f1", "mean_volume_um3", "true_mean_volume_um3"
OPTICS = {"na": 0.8, "wavelength": "0.46,0.55", "offset": 100, "iterations": 100}


def cohort(work: Path) -> Path:
    return slidefree.simulate(out=work / "cohort", preset="benchmark", parts="volumes")


def volumes_in(work: Path, split: str) -> list[Path]:
    folder = cohort(work) / "volumes"
    names = [row["name"] for row in read_table(folder / "splits.csv", ["name"]) if row["split"] == split]
    return [file for name in names if (file := folder / f"bit/{name}.ome.tif").exists()]


def true_part(volume: Path, part: str) -> Path:
    return volume.parents[2] / "truth" / part / volume.name


def simulated_tiles(work: Path, guided: int = 0) -> Path:
    """The first `guided` training volumes have deconvolved fluorescence. The held-out ones have their true nuclei."""
    source, glow = cohort(work) / "volumes", work / f"fluorescence-{guided}"
    if not glow.exists():
        (partial := glow.with_suffix(".partial")).mkdir(exist_ok=True)
        for volume in volumes_in(work, "train")[:guided]:
            slidefree.deconvolve(source / "fluorescence" / volume.name, out=partial / volume.name, **OPTICS)
        for volume in volumes_in(work, "validation") + volumes_in(work, "test"):
            shutil.copy(true_part(volume, "nuclei"), partial)
        partial.rename(glow)
    parts = {"volumes": source / "bit", "he": source / "he", "splits": source / "splits.csv"}
    return slidefree.dataset_histobit3d(out=work / f"tiles-{guided}", fluorescence=glow, **parts)


def nuclei_scores(model: Path, volumes: list[Path], **options: str) -> dict[str, float]:
    """The means over the volumes."""
    scores = [
        slidefree.evaluate_nuclei(
            slidefree.stain(volume, model=model, **options), true_part(volume, "nuclei"), segmenter="classical"
        )
        for volume in volumes
    ]
    return {name: round(np.mean([each[name] for each in scores]).item(), 3) for name in SCORES}
