"""Train the two small models that ship in the package, on simulated tissue alone, and write all the cards.

python training_scripts/demo_models.py WORK
"""

import shutil
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import slidefree
from slidefree.hub.cards import ModelFacts, dataset_card, model_card
from slidefree.inference.nuclei import Segmenter
from slidefree.inference.stainer import Stainer
from slidefree.provenance import make_record
from slidefree.training.loop import Phase, start_run
from slidefree.training.simpler.recipes import RECIPES as SIMPLER_RECIPES
from slidefree.training.stainer.crops import Domain
from slidefree.training.stainer.networks import Group
from slidefree.training.stainer.recipes import RECIPES as STAINER_RECIPES
from slidefree.training.stainer.setup import Setup
from slidefree.training.stainer.stage import Batch, StainerStage
from slidefree.workflows.demo import MODELS
from slidefree.workflows.stain_scores import Judge

CARDS = Path(__file__).parents[1] / "model_cards"
SMALL_VIT = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3, "patch_size": 8, "image_size": 48}
FROM_NOTHING = {"frozen_share": 0, "kept_share": 0, "steps": (5, 5, 250, 10), "peak_lr": (1e-4, 1e-4, 1e-3, 5e-5)}
REMARK = (
    "**This is a demo model.** `training_scripts/demo_models.py` trained it in minutes, on simulated tissue alone, and "
    "it is of no use on real slides. It is under the Apache 2.0 licence."
)
PAIRED = " It learnt from each slice's true H&E, which only a simulator has, so it does better than unpaired training."


class Paired(StainerStage):
    """Learns each simulated slice's true H&E."""

    def __init__(self, setup: Setup, truth: Path) -> None:
        super().__init__(setup.networks, setup.crops, "translate")
        phase, self.generator = setup.crops.phase, setup.networks.generators["ab"]
        stains = [
            slidefree.open_image(truth / f"{view.source}.ome.tif").volume() / np.float32(255) for view in phase.views
        ]
        self.truth = Domain(phase.stacks, [slidefree.open_image(stain, axes="ZYXS") for stain in stains])
        group = Group({"ab": self.generator})
        self.phases = [Phase("train", group, self.adam(group, self.recipe.lr), [self.losses], 1.0)]

    def batch(self, index: int, rank: int, processes: int) -> Batch:
        draws = np.random.default_rng([index, rank]).random((self.recipe.batch_size[1], 3))
        a, b = (
            np.stack([side.crop(self.crops.size, each) for each in draws]) for side in (self.crops.phase, self.truth)
        )
        return {
            "a": self.crops.processor.stack(torch.from_numpy(a[..., 0])),
            "b": torch.from_numpy(b).permute(0, 3, 1, 2),
        }

    def losses(self, group: nn.Module, batch: Batch) -> dict[str, Tensor]:
        phase, stain = (self.on_device(batch, name) for name in "ab")
        return group(lambda: {"loss": F.mse_loss(self.generator(phase).images, stain)})


def train_encoder(work: Path, cohort: Path) -> Path:
    if not (start := work / "start").exists():
        torch.manual_seed(0)
        slidefree.SimplerModel(slidefree.SimplerConfig(**SMALL_VIT)).save_pretrained(start)
        (start / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    tiles = slidefree.dataset_pairs(cohort / "pairs.csv", out=work / "tiles")
    run = slidefree.train_simpler(
        data=tiles, out=work / "simpler", recipe="quick", init=start, image_size=48, **FROM_NOTHING
    )
    card = (run / "README.md").read_text("utf-8").replace("## Use", f"{REMARK}\n\n## Use", 1)
    (work / "simpler-demo.md").write_text(card, "utf-8")
    return run


def train_stainer(work: Path, cohort: Path) -> Path:
    parts = {
        "volumes": "volumes/bit",
        "he": "volumes/he",
        "fluorescence": "truth/nuclei",
        "splits": "volumes/splits.csv",
    }
    volumes = slidefree.dataset_histobit3d(out=work / "volumes", **{k: cohort / v for k, v in parts.items()})
    changes = {"steps": (0, 2500), "lr": 1e-3, "betas": (0.9, 0.99), "checkpoint_every": 500}
    setup, folder = Setup(volumes, replace(STAINER_RECIPES["quick"], **changes)), work / "stainer"
    with start_run(folder, setup.recipe) as run:
        run.train(Paired(setup, cohort / "truth/he"), make_record("demo stainer", **changes), lambda _: {})
    setup.networks.offer(setup.networks.current(), 0)
    setup.networks.save(folder)
    scores = Judge(*setup.held_out(["validation"]), 2, None, Segmenter("classical"))(Stainer(folder, export=False))[0]
    data = {"Simulated volumes": len(setup.crops.phase.views)}
    facts = ModelFacts(
        kind="stainer", data=data, scores=scores, remark=REMARK + PAIRED, origin={"license": "apache-2.0"}
    )
    (work / "bit-stainer-demo.md").write_text(model_card(facts), "utf-8")
    return folder


def main(work: Path) -> None:
    cohort = slidefree.simulate(out=work / "cohort", preset="benchmark")
    for train, name, card in (
        (train_encoder, "simpler", "simpler-demo.md"),
        (train_stainer, "stainer", "bit-stainer-demo.md"),
    ):
        run = train(work, cohort)
        (MODELS / name).mkdir(parents=True, exist_ok=True)
        for file in (
            "config.json",
            "model.safetensors",
            "preprocessor_config.json",
            *["curves.png"] * (name == "simpler"),
        ):
            shutil.copyfile(run / file, MODELS / name / file)
        shutil.copyfile(work / card, MODELS / name / "README.md")
        shutil.copyfile(work / card, CARDS / card)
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
    main(Path(sys.argv[1]))
