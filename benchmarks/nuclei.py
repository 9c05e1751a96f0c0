"""Nuclei: accuracy on the real sets, speed beside MONAI, growth with the volume, and the viewer's size."""

import tempfile
from pathlib import Path

import numpy as np
import tifffile
import torch

import slidefree
from benchmarks.common import monai_metrics, parser, report, run_cli, timed
from slidefree.imaging.resample import resize_labels
from slidefree.metrics.nuclei import dice, hausdorff_95

metrics = monai_metrics()
SHAPE, SPACING = (40, 511, 800), (1.0, 0.5, 0.5)


def relabelled(labels: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(0)
    return np.stack([np.r_[0, 1 + rng.permutation(labels.max())].astype(labels.dtype)[plane] for plane in labels])


def accuracy(data: Path) -> None:
    embryo = {"mpp": 0.8, "z_step": 2}
    for path in sorted(data.glob("bbbc050-nuclei-3d/*labels.tif")):
        merged = slidefree.nuclei(relabelled(tifffile.imread(path)), from_masks=True, **embryo)
        image = path.with_name(path.name.replace("labels", "image"))
        raw = slidefree.evaluate_nuclei(image, path, segmenter="classical", **embryo)
        merge_f1 = slidefree.evaluate_nuclei(merged, path, **embryo)["f1"]
        print(f"{path.name}: merge F1 {merge_f1:.3f}; classical Dice {raw['dice']:.3f}, F1 {raw['f1']:.2f}")
    for path in sorted(data.glob("monuseg-sample/*he.tif")):
        truth = path.with_name(path.name.replace("he.tif", "labels.png"))
        scores = slidefree.evaluate_nuclei(path, truth, segmenter="classical", mpp=0.25)
        print(f"{path.name}: classical Dice {scores['dice']:.3f}, F1 {scores['f1']:.2f}")


def speed(labels: np.ndarray, work: Path) -> None:
    def filled(shape: tuple[int, ...]) -> np.ndarray:
        return np.pad(labels, [(0, max(0, n - m)) for n, m in zip(shape, labels.shape, strict=True)], "wrap")[
            tuple(map(slice, shape))
        ]

    seconds = []
    for shape in (SHAPE, (SHAPE[0], 2 * SHAPE[1], 5 * SHAPE[2])):
        truth = filled(shape)
        a, b, masks = truth > 0, np.roll(truth > 0, (1, 2, 3), (0, 1, 2)), relabelled(truth)
        scoring, ours = timed(lambda a=a, b=b: (dice(a, b), hausdorff_95(a, b, SPACING)[0]))
        merging, merged = timed(lambda masks=masks: slidefree.nuclei(masks, from_masks=True, mpp=0.5, z_step=1))
        print(f"{shape}, {merged.max()} nuclei: Dice and HD95 {scoring:.2f} s, merge {merging:.2f} s", flush=True)
        seconds.append((scoring, merging))
        if shape == SHAPE:
            sides = [torch.from_numpy(mask)[None, None] for mask in (a, b)]
            hd95 = {"include_background": True, "percentile": 95, "spacing": SPACING}
            reference, theirs = timed(
                lambda s=sides, o=hd95: (metrics.compute_dice(*s), metrics.compute_hausdorff_distance(*s, **o))
            )
            report("MONAI", reference, reference, str([round(value.item(), 4) for value in theirs]))
            report("Dice and HD95", scoring, reference, str(np.round(ours, 4)))
            for name, mask in (("a", a), ("b", b)):
                tifffile.imwrite(work / f"{name}.tif", mask.view(np.uint8))
            command = "evaluate", "nuclei", work / "a.tif", work / "b.tif", "--mpp=0.5", "--z-step=1"
            report("all scores, from a cold command line", run_cli(*command)[0], reference)
    print("ten times the volume takes {:.1f}x and {:.1f}x as long".format(*np.divide(seconds[1], seconds[0])))


def viewer(data: Path, labels: np.ndarray, work: Path) -> None:
    """Real textures at their own pixel size, repeated to fill the authors' usual stack."""

    def stack(path: Path) -> np.ndarray:
        plane = np.tile(slidefree.open_image(path).plane(), (2, 2, 1))[:1302, :1866]
        return np.stack([np.roll(plane, 9 * z, 0) for z in range(32)]).squeeze()

    phase, stain = stack(data / "phase-dapi-neurons/phase_z06.png"), stack(data / "monuseg-sample/02_he.tif")
    options = {"mpp": 0.25, "z_step": 0.5, "segmenter": "classical", "input": phase, "viewer": work / "viewer.html"}
    seconds, _ = timed(lambda: slidefree.evaluate_nuclei(stain, resize_labels(labels, phase.shape), **options))
    print(f"segmenting, scoring and viewer: {seconds:.0f} s, {options['viewer'].stat().st_size / 1e6:.1f} MB")


def main() -> None:
    data = parser(__doc__).parse_args().shared / "data"
    accuracy(data)
    with tempfile.TemporaryDirectory() as folder:
        cohort = slidefree.simulate(out=Path(folder, "cohort"), parts="volumes")
        labels = slidefree.open_image(cohort / "truth/nuclei/V001.ome.tif").volume()[..., 0]
        speed(labels, Path(folder))
        viewer(data, labels, Path(folder))


if __name__ == "__main__":
    main()
