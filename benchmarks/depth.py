"""What depth, fluorescence, doubt and distillation bring, beside the paper's method at equal training time."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import tifffile
import torch
from scipy import ndimage
from sklearn.metrics import roc_auc_score

import slidefree
from benchmarks.common import baseline, parser, psnr, report, timed
from benchmarks.inputs import write_stack
from benchmarks.stainers import train
from benchmarks.volumes import nuclei_scores, simulated_tiles, true_part, volumes_in
from slidefree.imaging.image import Level
from slidefree.inference.stainer import Stainer
from slidefree.metrics.nuclei import match_nuclei
from slidefree.training.tracking import read_log

SPACING = {"mpp": 0.5, "z_step": 1}
PAPER_STEP_TRIAL = 12


def shifted_psnr(model: Path, volume: Path) -> float:
    """Of the middle slices, laid two by two so that the tiles have joins, when the grid moves by half a tile."""
    stainer = Stainer(model, export=False)
    half, raw = stainer.config.tile_size // 2, slidefree.open_image(volume).volume()[..., 0]
    wide = np.pad(raw, ((0, 0), (0, max(0, 5 * half - 256)), (0, max(0, 5 * half - 256))), "symmetric")
    view = stainer.view(slidefree.open_image(wide, **SPACING))[0]

    def moved(z: int, rows: slice, columns: slice) -> np.ndarray:
        return view.read(
            rows.start + half, columns.start + half, rows.stop - rows.start, columns.stop - columns.start, z=z
        )

    views = view, replace(view, levels=(Level(view.height - half, view.width - half, moved),))
    first, second = (
        np.concatenate(list(stainer.bands(v, v.height, v.width, slices=[12], description=None))) for v in views
    )
    edge = 32  # The second image has a border there, which no grid could hide.
    return psnr(first[half + edge :, half + edge :], second[edge:, edge:])


def flicker(stain: np.ndarray, truth: np.ndarray) -> float:
    """The mean change of colour between slices in blocks of 32 px, in grey levels, beyond the truth's."""
    blocks = (x.reshape(len(x), 8, 32, 8, 32, 3).mean((2, 4)) for x in (stain, truth))
    ours, theirs = (np.abs(np.diff(each, axis=0)).mean() for each in blocks)
    return float(ours - theirs)


def describe(model: Path, volumes: list[Path]) -> None:
    excess, wrong, doubts = [], [], []
    for volume in volumes:
        stain, doubt = slidefree.stain(volume, model=model, doubt=True)
        excess.append(flicker(stain, slidefree.open_image(true_part(volume, "he")).volume()))
        found = slidefree.nuclei(stain, segmenter="classical", **SPACING)
        side = match_nuclei(found, slidefree.open_image(true_part(volume, "nuclei")).volume()[..., 0])[0]
        wrong += list(~side.matched)
        doubts += list(ndimage.mean(doubt, found, side.labels))
    noise = np.random.default_rng(0).normal(1000, 20, (24, 256, 256))
    invented = slidefree.nuclei(slidefree.stain(noise, model=model, **SPACING), segmenter="classical", **SPACING).max()
    print(
        f">> {model.name}: {nuclei_scores(model, volumes)}; "
        f"grid moved {shifted_psnr(model, volumes[0]):.1f} dB; flicker "
        f"{np.mean(excess):+.2f}; doubt AUC {roc_auc_score(wrong, doubts):.3f}; {invented} nuclei in noise",
        flush=True,
    )


def guided(work: Path, shared: Path, changes: dict[str, object], split: str) -> None:
    describe(train(simulated_tiles(work, 2), work / "guided", changes), volumes_in(work, split))


def depth(work: Path, shared: Path, changes: dict[str, object], split: str) -> None:
    describe(train(simulated_tiles(work), work / "depth", changes), volumes_in(work, split))


def paper(work: Path, shared: Path, changes: dict[str, object], split: str) -> None:
    """For as long as `guided` trained, which must have run before."""
    log, changes = read_log(work / "guided/log.jsonl"), changes | {"recipe": "quick-paper"}
    budget = np.median([line["seconds"] for line in log]) * log[-1]["step"]
    trial = {"steps": (0, PAPER_STEP_TRIAL), "log_every": 1, "validation_features": "none"}
    timing = read_log(train(simulated_tiles(work), work / "paper-timing", changes | trial) / "log.jsonl")
    steps = round(0.97 * budget / np.median([line["seconds"] for line in timing]))
    length = {"steps": (steps // 10, steps), "validate_every": -(-steps // 2)}
    describe(train(simulated_tiles(work), work / "paper", changes | length), volumes_in(work, split))


def student(work: Path, shared: Path, changes: dict[str, object], split: str) -> None:
    """Of `guided`, from the phase volumes alone."""
    tiles = slidefree.dataset_histobit3d(volumes=volumes_in(work, "train"), out=work / "unlabelled")
    model = train(tiles, work / "student", changes | {"recipe": "distill", "init": work / "guided"})
    describe(model, volumes_in(work, split))
    plain, live = baseline(shared, "plain_stainer"), slidefree.LiveStainer(model, precision="fp32", **SPACING)
    weights, tile = plain.random_weights(), torch.rand(1, 3, 512, 512)
    with torch.inference_mode():
        reference = min(timed(lambda: plain.generate(weights, tile))[0] for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        stack = write_stack(Path(folder, "in.ome.tif"), (8, 1302, 1866), mpp=0.5)
        seconds, _ = timed(
            lambda: slidefree.stain(stack, model=model, out=Path(folder, "out.ome.tif"), precision="fp32")
        )
    report("the student on 96 tiles, file to file", seconds, 96 * reference)
    live(frame := np.random.default_rng(0).poisson(1000, (512, 512)))
    report("a live frame of 512 px", np.median([timed(lambda: live(frame))[0] for _ in range(20)]), reference)


def neurons(work: Path, shared: Path, changes: dict[str, object], split: str) -> None:
    """The files state no spacing. At these nominal values a nucleus is 8 µm wide. The projection guides every plane."""
    data, spacing, half = shared / "data", {"mpp": 0.25, "z_step": 1}, 512
    phase = np.stack([slidefree.open_image(f).plane()[..., 0] for f in sorted(data.glob("phase-dapi-neurons/phase*"))])
    dapi = slidefree.open_image(data / "phase-dapi-neurons/dapi.png").plane()[..., 0]
    for name, volume in (("phase", phase), ("dapi", np.broadcast_to(dapi, phase.shape))):
        if not (file := work / f"left-{name}.tif").exists():
            tifffile.imwrite(file, volume[..., :half], photometric="minisblack")
    parts = {"volumes": work / "left-phase.tif", "fluorescence": work / "left-dapi.tif"}
    tiles = slidefree.dataset_histobit3d(
        **parts, he=sorted(data.glob("monuseg-sample/*_he.tif")), out=work / "neuron-tiles", **spacing
    )
    stain = slidefree.stain(phase[..., half:], model=train(tiles, work / "neurons", changes), **spacing)[
        len(phase) // 2
    ]
    shown = [np.uint8(255 * (x[:, half:] / np.percentile(x, 99.8)).clip(0, 1)) for x in (phase[len(phase) // 2], dapi)]
    PIL.Image.fromarray(np.hstack([np.dstack([shown[0]] * 3), stain, np.dstack([shown[1]] * 3)])).save(
        work / "neurons.png"
    )
    scores = slidefree.evaluate_nuclei(stain, dapi[:, half:], predicted_is="he", segmenter="classical", mpp=0.25)
    print(f">> neurons, right half: Dice {scores['dice']:.3f}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (guided, depth, paper, student, neurons)}
    arguments = parser(__doc__)
    arguments.add_argument("work", type=Path, help="folder for the datasets and the runs; a rerun resumes")
    arguments.add_argument("parts", nargs="+", choices=parts)
    arguments.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="changes to the recipe")
    arguments.add_argument("--split", default="test", help="validation, while choosing settings")
    options = arguments.parse_args()
    for part in options.parts:
        parts[part](options.work, options.shared.resolve(), dict(c.split("=") for c in options.set), options.split)


if __name__ == "__main__":
    main()
