"""Train the two small models that ship in the package, on simulated tissue alone, and write all the cards.

python -m training_scripts.demo_models WORK [simpler] [stainer]
"""

import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import torch

import slidefree
from benchmarks.volumes import simulated_tiles
from slidefree.hub.cards import ModelFacts, dataset_card, model_card
from slidefree.training.simpler.recipes import RECIPES as SIMPLER_RECIPES
from slidefree.training.stainer.recipes import RECIPES as STAINER_RECIPES
from slidefree.workflows.demo import MODELS

CARDS = Path(__file__).parents[1] / "model_cards"
SMALL_VIT = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3, "patch_size": 8, "image_size": 48}
FROM_NOTHING = {"frozen_share": 0, "kept_share": 0, "steps": (5, 5, 250, 10), "peak_lr": (1e-4, 1e-4, 1e-3, 5e-5)}
REMARK = (
    "**This is a demo model.** `training_scripts/demo_models.py` trained it in minutes, on simulated tissue alone, and "
    "it is of no use on real slides. It is under the Apache 2.0 licence."
)
FILES = "config.json", "model.safetensors", "preprocessor_config.json", "curves.png"


def train_encoder(work: Path) -> Path:
    if not (start := work / "start").exists():
        torch.manual_seed(0)
        slidefree.SimplerModel(slidefree.SimplerConfig(**SMALL_VIT)).save_pretrained(start)
        (start / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    cohort = slidefree.simulate(out=work / "pairs", preset="benchmark", parts="pairs")
    tiles = slidefree.dataset_pairs(cohort / "pairs.csv", out=work / "tiles")
    return slidefree.train_simpler(
        data=tiles, out=work / "simpler", recipe="quick", init=start, image_size=48, layout_side=0, **FROM_NOTHING
    )


def train_stainer(work: Path) -> Path:
    """The run that `benchmarks.depth` calls guided."""
    return slidefree.train_stainer(data=simulated_tiles(work, 2), out=work / "guided", recipe="quick")


def main(work: Path, names: list[str]) -> None:
    models = {"simpler": (train_encoder, "simpler-demo.md"), "stainer": (train_stainer, "bit-stainer-demo.md")}
    for name in names or models:
        run = models[name][0](work)
        for file in FILES:
            shutil.copyfile(run / file, MODELS / name / file)
        card = (run / "README.md").read_text("utf-8").replace("## Use", f"{REMARK}\n\n## Use", 1)
        card = card if "\nlicense:" in card else card.replace("---\n", "---\nlicense: apache-2.0\n", 1)
        for target in (MODELS / name / "README.md", CARDS / models[name][1]):
            target.write_text(card, "utf-8")
    untrained = {
        "simpler-vitl16": model_card(
            ModelFacts(kind="simpler", trained=False, recipe=asdict(SIMPLER_RECIPES["paper"]))
        ),
        "bit-stainer": model_card(ModelFacts(kind="stainer", trained=False, recipe=asdict(STAINER_RECIPES["paper"]))),
        "simpler-pairs": dataset_card("dataset pairs", {}, {}),
        "histobit3d": dataset_card("dataset histobit3d", {}, {}),
    }
    for name, text in untrained.items():
        (CARDS / f"{name}.md").write_text(text, "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
