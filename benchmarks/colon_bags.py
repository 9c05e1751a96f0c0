"""Slide classification on bags of real colon tiles, with 5 to 10% tumour in the positive ones."""

import csv
import json
from pathlib import Path

import numpy as np
import PIL.Image
from sklearn.metrics import roc_auc_score

import slidefree
from benchmarks.common import parser
from slidefree.inference.features import write_features
from slidefree.inference.image_features import load_extractor

PATIENTS, BAGS_EACH, TILES = 30, 4, 40


def colon_features(folder: Path, rows: list[dict[str, str]], cache: Path) -> np.ndarray:
    if not cache.exists():
        extract = load_extractor("dinov2")[0]
        batches = (rows[start : start + 8] for start in range(0, len(rows), 8))
        tiles = (np.stack([PIL.Image.open(folder / row["path"]) for row in batch]) for batch in batches)
        np.save(cache, np.concatenate(list(map(extract, tiles))))
    return np.load(cache)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("work", type=Path)
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    work, folder, rng = options.work, options.shared / "data/lc25000-colon", np.random.default_rng(options.seed)
    work.mkdir(exist_ok=True)
    with (folder / "labels.csv").open() as file:
        rows = list(csv.DictReader(file))
    features, tumour = (
        colon_features(folder, rows, work / "tiles.npy"),
        np.array([r["label"] != "benign" for r in rows]),
    )
    # Each group of copies goes to one made-up patient, so that none is on both sides of a split.
    groups = np.unique([row["group"] for row in rows], return_inverse=True)[1]
    owners = (rng.permutation(groups.max() + 1) % PATIENTS)[groups]

    sheet, truth = ["slide,label,patient"], {}
    coords = 224 * np.indices((8, TILES // 8)).reshape(2, -1).T
    for bag in range(PATIENTS * BAGS_EACH):
        own, count = owners == bag // BAGS_EACH, bag % 2 * rng.integers(round(0.05 * TILES), round(0.1 * TILES) + 1)
        picks = [rng.choice(np.flatnonzero(own & (tumour == t)), n) for t, n in ((True, count), (False, TILES - count))]
        chosen = rng.permutation(np.concatenate(picks))
        write_features(
            work / f"features/{bag}.h5",
            coords,
            [features[chosen]],
            tissue=np.ones(len(coords)),
            attributes={},
            encoder="",
            record={},
        )
        sheet.append(f"{bag},{('benign', 'tumour')[bag % 2]},{bag // BAGS_EACH}")
        truth[bag] = tumour[chosen]
    (work / "labels.csv").write_text("\n".join(sheet))

    metrics = slidefree.mil_train(work / "features", labels=work / "labels.csv", out=work / "out")
    maps = [json.loads((work / f"out/heatmaps/{bag}/tiles.geojson").read_text())["features"] for bag in truth]
    evidence = [tile["properties"]["measurements"]["evidence tumour"] for tiles in maps for tile in tiles]
    print({name: metrics[name] for name in ("auc", "auc_interval", "accuracy")})
    print(f"tumour tiles by their evidence: AUC {roc_auc_score(np.concatenate(list(truth.values())), evidence):.3f}")


if __name__ == "__main__":
    main()
