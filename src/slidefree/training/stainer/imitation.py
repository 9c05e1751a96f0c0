"""Learning from pairs, with no cycle: a slice whose contrast flips through focus cannot be redrawn from its stain."""

from functools import partial

import torch

from slidefree.training.loop import Figures, Phase
from slidefree.training.schedules import warm_cosine
from slidefree.training.stainer.crops import Crops
from slidefree.training.stainer.networks import Group, Networks
from slidefree.training.stainer.stage import Batch, StainerStage, Terms

WARMUP = 0.05
FINISH = 0.7  # Of the steps. Only after these do fluorescence and `rim_weight` correct what phantoms have taught.


class Imitation(StainerStage):
    def __init__(self, networks: Networks, crops: Crops, name: str) -> None:
        super().__init__(networks, crops, name)
        group = Group({"ab": networks.generators["ab"]})
        self.optimizer = torch.optim.AdamW(group.parameters(), betas=(0.9, 0.99), fused=True)
        part = lambda group, batch: dict(group(partial(self.losses, batch)))  # noqa: E731
        self.phases = [Phase("train", group, self.optimizer, [part], 1.0)]

    def batch(self, index: int, rank: int, processes: int) -> Batch:
        recipe, late = self.recipe, index >= FINISH * self.steps * self.recipe.accumulation
        return {"pairs": self.crops.paired(self.index, index, recipe.pair_batch_size, rank, processes, guided=late)}

    def before_step(self, step: int) -> Figures:
        lr = self.optimizer.param_groups[0]["lr"] = warm_cosine(self.recipe.pair_lr, 0, step, self.steps, WARMUP)
        self.rim_weight = self.recipe.rim_weight * (step >= FINISH * self.steps)
        return {"stage": self.index + 1, "lr": lr}

    def losses(self, batch: Batch) -> Terms:
        terms = self.guidance(batch, self.rim_weight)
        return {"loss": terms["guidance"], "spread": terms["spread"]}
