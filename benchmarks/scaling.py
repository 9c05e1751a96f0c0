"""Each command at a usual size and at ten times it, on simulated inputs. `mil` and `cluster` include their reports."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

import slidefree
from benchmarks.common import parser, timed
from benchmarks.inputs import simulated_pair
from slidefree.imaging import write
from slidefree.provenance import make_record

Job = Callable[[], object]


def register(work: Path, times: int) -> dict[str, Job]:
    images = simulated_pair(round(1280 * times**0.5 / 4) * 4)[1]
    for name in ("sim", "he", "remounted"):
        write.write_image(work / f"{name}.ome.tif", images[name], make_record("simulate"))
    (work / "pairs.csv").write_text("he,sim\nhe.ome.tif,sim.ome.tif\n")
    return {
        "register": lambda: slidefree.register(work / "sim.ome.tif", work / "remounted.ome.tif", out=work / "out"),
        "dataset": lambda: slidefree.dataset_pairs(work / "pairs.csv", out=work / "tiles"),
    }


def cohort(work: Path, times: int) -> dict[str, Job]:
    rng = np.random.default_rng(0)
    kinds, features = rng.normal(size=(8, 384)), work / "features"
    features.mkdir()
    for slide in range(10):
        with h5py.File(features / f"{slide}.h5", "w") as file:
            which = rng.integers(7 + slide % 2, size=500 * times)
            file["features"] = (kinds[which] + rng.normal(size=(len(which), 384))).astype(np.float32)
            file["coords"] = 256 * np.column_stack(np.divmod(np.arange(len(which)), 50))
            file["tissue"] = np.minimum(1, rng.uniform(0.2, 3, len(which)))  # Three tiles in ten are at an edge.
    (work / "labels.csv").write_text("slide,label\n" + "".join(f"{slide},{slide % 2}\n" for slide in range(10)))
    return {
        "mil": lambda: slidefree.mil_train(features, labels=work / "labels.csv", out=work / "mil", folds=2, epochs=5),
        "cluster": lambda: slidefree.cluster(features, out=work / "clusters"),
    }


def volume(work: Path, times: int) -> dict[str, Job]:
    truth = slidefree.simulate(out=work.parent / "cohort", parts="volumes") / "truth/he/V001.ome.tif"
    stain = np.tile(slidefree.open_image(truth).volume(), (1, 1 + (times > 1), max(1, times // 2), 1))
    spacing = {"mpp": 0.5, "z_step": 1}
    return {
        "nuclei": lambda: slidefree.nuclei(stain, out=work / "labels.ome.tif", segmenter="classical", **spacing),
        "view": lambda: slidefree.view(stain[..., 0], stain, out=work / "view.html", **spacing),
    }


def main() -> None:
    parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SLIDEFREE_CACHE"] = folder
        for inputs in (register, cohort, volume):
            seconds: dict[str, list[float]] = {}
            for turn, times in enumerate((1, 1, 10)):  # The first turn pays for the imports.
                (work := Path(folder, f"{inputs.__name__}{turn}")).mkdir()
                for name, job in inputs(work, times).items():
                    seconds.setdefault(name, []).append(timed(job)[0])
            for name, (_, usual, large) in seconds.items():
                print(f"{name:<10}{usual:7.2f} s {large:7.2f} s {large / usual:5.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
