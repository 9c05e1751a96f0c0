"""Five folds of `mil train` beside a plain loop that takes one whole bag per step, and a search of a million tiles."""

import json
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import nn

import slidefree
from benchmarks.common import parser, report, run_cli, timed

SLIDES, TILES, WIDTH = 115, 10_000, 1024


def write_cohort(work: Path) -> None:
    """Simulated features: 24 kinds of benign tile, an offset for each slide, and 1 to 5% tumour in every other one."""
    rng = np.random.default_rng(0)
    kinds = rng.normal(size=(25, WIDTH)).astype(np.float32)
    (work / "features").mkdir(parents=True, exist_ok=True)
    for slide in range(SLIDES):
        which = rng.choice(24, TILES, p=rng.dirichlet(np.ones(24)))
        which[rng.random(TILES) < slide % 2 * rng.uniform(0.01, 0.05)] = 24
        features = rng.standard_normal((TILES, WIDTH), np.float32) + kinds[which] + 0.3 * rng.normal(size=WIDTH)
        with h5py.File(work / f"features/{slide}.h5", "w") as file:
            file["features"], file["coords"] = (
                features.astype(np.float32),
                256 * np.indices((100, 100)).reshape(2, -1).T,
            )
    (work / "labels.csv").write_text("slide,label\n" + "".join(f"{slide},{slide % 2}\n" for slide in range(SLIDES)))


def plain_auc(work: Path, epochs: int) -> float:
    def logits(net: nn.ModuleList, slide: int) -> torch.Tensor:
        with h5py.File(work / f"features/{slide}.h5") as file:
            hidden = F.dropout(net[0](torch.from_numpy(file["features"][:])).relu(), 0.25, net.training)
        return net[4](net[3](net[1](hidden).tanh() * net[2](hidden).sigmoid()).softmax(0).T @ hidden)

    torch.manual_seed(0)
    labels, scores = np.arange(SLIDES) % 2, np.zeros(SLIDES)
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels):
        net = nn.ModuleList(nn.Linear(*s) for s in ((WIDTH, 512), (512, 384), (512, 384), (384, 1), (512, 2)))
        optimizer = torch.optim.AdamW(net.parameters(), 1e-4, weight_decay=1e-5)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train))
        for slide in np.concatenate([np.random.default_rng(epoch).permutation(train) for epoch in range(epochs)]):
            F.cross_entropy(logits(net, slide), torch.tensor([labels[slide]])).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            scores[test] = [logits(net.eval(), slide).diff().item() for slide in test]
    return roc_auc_score(labels, scores)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("work", type=Path, help="folder for 4.7 GB of features")
    arguments.add_argument("--epochs", type=int, default=2, help="of both; the plain loop takes minutes for each")
    options = arguments.parse_args()
    work = options.work
    if not (work / "labels.csv").exists():
        write_cohort(work)

    command = "mil", "train", work / "features", "--labels", work / "labels.csv", "--out", work / "out"
    seconds, peak = run_cli(*command, "--epochs", options.epochs)
    ours = json.loads((work / "out/metrics.json").read_text())["auc"]
    print(f"{seconds:.0f} s, AUC {ours:.3f}", flush=True)
    reference, auc = timed(lambda: plain_auc(work, options.epochs))
    report("plain loop", reference, reference, f"AUC {auc:.3f}")
    report("mil train, cold, with heatmaps and report", seconds, reference, f"AUC {ours:.3f}, {peak:.2f} GB")

    loading, index = timed(lambda: slidefree.TileIndex(work / "features"))
    slowest = max(timed(lambda row=row: index.search(row))[0] for row in index.bags[0].read()[:5])
    print(f"search of {SLIDES * TILES:,} tiles: {loading:.1f} s to load, and at most {slowest:.2f} s a query")


if __name__ == "__main__":
    main()
