"""The quick recipe on the real SHG and H&E cores: cross-modal recall on four held-out cores, and the effect on H&E."""

import csv
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import slidefree
from benchmarks.common import parser, timed
from slidefree.data.paired_tiles import PairedTiles
from slidefree.inference.encoder import Encoder
from slidefree.metrics.alignment import partner_ranks
from slidefree.workflows.evaluate import embed_pairs

START, TEST_CORES = "facebook/dinov2-small", (2, 5, 8, 11)


def build(cores: Path, numbers: list[int], split: str, out: Path) -> Path:
    """Test cores are taken as published, so that no hard tile is dropped as untrusted."""
    table = out.with_suffix(".csv")
    if not table.exists():
        table.write_text(
            "he,sim,split\n" + "".join(f"{cores}/{n:02}_he.tif,{cores}/{n:02}_shg.tif,{split}\n" for n in numbers)
        )
    return slidefree.dataset_pairs(table, out=out, mpp=2, tile_mpp=2, tile_size=64, aligned=split == "test")


def probe_accuracy(model: str | Path, folder: Path) -> float:
    """Of a linear probe on the colon tiles, through the model's own processor, in five folds by group."""
    with (folder / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    encoder, features = Encoder(model), []
    for start in range(0, len(rows), 16):
        tiles = np.stack([PIL.Image.open(folder / row["path"]) for row in rows[start : start + 16]])
        features.append(
            encoder(encoder.processor.resize_tiles(torch.from_numpy(tiles).permute(0, 3, 1, 2))).cpu().numpy()
        )
    labels, groups = ([row[column] for row in rows] for column in ("label", "group"))
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000))
    return float(
        cross_val_score(probe, np.concatenate(features), labels, groups=groups, cv=StratifiedGroupKFold(5)).mean()
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("work", type=Path, help="folder for the datasets and the run; a rerun resumes")
    options = arguments.parse_args()
    work, data = options.work, options.shared.resolve() / "data"
    work.mkdir(exist_ok=True)
    cores = data / "shg-he-cores/aligned"
    train = build(cores, [n for n in range(1, 13) if n not in TEST_CORES], "train", work / "train")
    test = build(cores, list(TEST_CORES), "test", work / "test")

    seconds, model = timed(lambda: slidefree.train_simpler(data=train, out=work / "model", recipe="quick", init=START))
    print(f"training: {seconds / 60:.1f} min", flush=True)
    print(slidefree.evaluate_alignment(model=model, data=test), flush=True)
    tiles = PairedTiles.open(test, "test")
    he, sim = embed_pairs(Encoder(model), tiles, tiles.paired, None)
    hits, slides = partner_ranks(sim, he)[0] == 1, np.array(tiles.rows.column("slide"))
    print(
        "recall@1 by core:",
        {str(s): f"{hits[slides == s].sum()}/{(slides == s).sum()}" for s in np.unique(slides)},
        flush=True,
    )
    print(f"colon probe, trained: {probe_accuracy(model, data / 'lc25000-colon'):.4f}", flush=True)
    print("untrained:", slidefree.evaluate_alignment(model=START, data=test), flush=True)
    print(f"colon probe, untrained: {probe_accuracy(START, data / 'lc25000-colon'):.4f}", flush=True)


if __name__ == "__main__":
    main()
