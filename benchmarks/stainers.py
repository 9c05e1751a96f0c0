"""The paper's table on simulated BIT, and what the quick stainer learns from two real modalities without pairs."""

from pathlib import Path

import numpy as np
import PIL.Image
from scipy import ndimage

import slidefree
from benchmarks.common import parser, timed
from benchmarks.volumes import simulated_tiles


def train(tiles: Path, out: Path, changes: dict[str, object]) -> Path:
    seconds, model = timed(lambda: slidefree.train_stainer(data=tiles, out=out, **{"recipe": "quick"} | changes))
    print(f"{out.name}: trained in {seconds / 60:.1f} min", flush=True)
    return model


def table(work: Path, _: Path, changes: dict[str, object]) -> None:
    tools = {"features": "dinov2", "segmenter": "classical", "tiles": 128}
    for row in slidefree.ablate_stainer(
        data=simulated_tiles(work), out=work / "table", recipe="quick", **tools | changes
    ):
        print(row)


def dapi_tiles(work: Path, data: Path) -> Path:
    dapi = data / "deepliif-hematoxylin-dapi/bladder_dapi.png"
    he = sorted(data.glob("monuseg-sample/*_he.tif"))
    return slidefree.dataset_histobit3d(volumes=dapi, he=he, out=work / "dapi", mpp=0.25)


def dapi_dice(model: Path, data: Path, organ: str) -> float:
    folder = data / "deepliif-hematoxylin-dapi"
    stain = slidefree.stain(folder / f"{organ}_dapi.png", model=model, mpp=0.25)
    PIL.Image.fromarray(stain).save(model.with_name(f"{model.name}-{organ}.png"))
    mask = slidefree.open_image(folder / f"{organ}_mask.png").plane().any(-1)
    return slidefree.evaluate_nuclei(stain, mask, predicted_is="he", segmenter="classical", mpp=0.25)["dice"]


def dapi(work: Path, data: Path, changes: dict[str, object]) -> None:
    print(f"lung: Dice {dapi_dice(train(dapi_tiles(work, data), work / 'dapi-stainer', changes), data, 'lung'):.3f}")


def seeds(work: Path, data: Path, changes: dict[str, object]) -> None:
    """A swap would put the darkness between the nuclei, where Dice is near zero."""
    for seed in range(5):
        short = {"steps": (10, 100), "validation_features": "none", "seed": seed}
        model = train(dapi_tiles(work, data), work / f"seed-{seed}", short | changes)
        print(f"seed {seed}, bladder: Dice {dapi_dice(model, data, 'bladder'):.3f}", flush=True)


def autofluorescence(work: Path, data: Path, changes: dict[str, object]) -> None:
    folder = data / "utom-autofluorescence-he"
    tiles = slidefree.dataset_histobit3d(volumes=folder / "01_af.png", he=folder / "01_he.png", out=work / "af", mpp=1)
    stain = slidefree.stain(folder / "02_af.png", model=train(tiles, work / "af-stainer", changes), mpp=1)
    slidefree.register(folder / "02_af.png", folder / "02_he.png", out=work / "registered", mpp=1)
    real = slidefree.open_image(work / "registered/registered.ome.tif").plane(fill=255)
    PIL.Image.fromarray(np.hstack([stain, real])).save(work / "af-stainer.png")
    densities = [ndimage.gaussian_filter(-np.log(x.clip(1) / 255).mean(-1), 8).ravel() for x in (stain, real)]
    print(f"core 02: correlation {np.corrcoef(*densities)[0, 1]:.3f}")


def main() -> None:
    parts = {part.__name__: part for part in (table, dapi, autofluorescence, seeds)}
    arguments = parser(__doc__)
    arguments.add_argument("work", type=Path, help="folder for the datasets and the runs; a rerun resumes")
    arguments.add_argument("parts", nargs="+", choices=parts)
    arguments.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="changes to the recipe")
    arguments.add_argument("--minutes", type=float, help="for each row of the table")
    options = arguments.parse_args()
    changes = dict(change.split("=") for change in options.set) | (
        {"minutes": options.minutes} if options.minutes else {}
    )
    for part in options.parts:
        parts[part](options.work, options.shared.resolve() / "data", changes)


if __name__ == "__main__":
    main()
