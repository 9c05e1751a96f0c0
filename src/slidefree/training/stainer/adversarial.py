"""The discriminators' turn, and what the generators' losses share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from slidefree.training.loop import Figures, Phase
from slidefree.training.schedules import cosine
from slidefree.training.stainer.crops import Crops
from slidefree.training.stainer.losses import gradient_penalty, least_squares_loss
from slidefree.training.stainer.networks import Networks
from slidefree.training.stainer.stage import Batch, StainerStage, Terms, spread_of

WEIGHTED = "cycle", "identity", "content", "style", "penalty", "guidance"


class Adversarial(StainerStage):
    def __init__(
        self, networks: Networks, crops: Crops, generating: Sequence[Callable[[Batch], Terms]], pairs: int
    ) -> None:
        super().__init__(networks, crops, "translate")
        recipe, self.pairs = self.recipe, pairs
        self.phases = [
            Phase(name, group, self.adam(group, lr), [partial(self.weighted, part) for part in parts])
            for name, group, lr, parts in (
                ("generator", networks.generators, recipe.lr, generating),
                ("discriminator", networks.discriminators, recipe.discriminator_lr, [self.discriminate]),
            )
        ]
        self.weights = {name: getattr(recipe, f"{name}_weight") for name in WEIGHTED}

    def batch(self, index: int, rank: int, processes: int) -> Batch:
        known = {"pairs": self.crops.paired(self.index, index, self.pairs, rank, processes)} if self.pairs else {}
        return super().batch(index, rank, processes) | known

    def before_step(self, step: int) -> Figures:
        recipe, progress = self.recipe, step / max(self.steps - 1, 1)
        self.rng = np.random.default_rng([recipe.seed, step])  # The same in every process.
        # On a dark background it stays, or the discriminator fades dim nuclei until they are as few as in the H&E.
        lasting = self.crops.processor.background == "none"
        self.weights["polarity"] = cosine(recipe.polarity_weight, lasting * recipe.polarity_weight, progress)
        return super().before_step(step)

    def weighted(self, part: Callable[[Batch], Terms], group: nn.Module, batch: Batch) -> Terms:
        self.networks.discriminators.requires_grad_(part == self.discriminate)
        terms = dict(group(partial(part, batch)))
        weights = {name: self.weights.get(name.partition("_")[0], 1) for name in terms if name != "spread"}
        return terms | {"loss": torch.stack([weight * terms[name] for name, weight in weights.items()]).sum()}

    def memory(self, domain: str, kind: str) -> Any:
        return self.networks.memories[domain].get_submodule(kind)

    def fooling(self, domain: str, images: Tensor, batch: Batch) -> Terms:
        """Leaves the images in the batch, for the discriminator's turn."""
        batch[f"fake_{domain}"] = images.detach()
        scores = self.networks.discriminators[domain](images, self.memory(domain, "fake").held)[0]
        spread = spread_of(images) if domain == "b" else {}
        return {f"adversarial_{domain}": least_squares_loss(scores, 1)} | spread

    def discriminate(self, batch: Batch) -> Terms:
        terms = {}
        for domain, critic in self.networks.discriminators.items():
            images = {
                "real": self.on_device(batch, domain),
                "fake": self.memory(domain, "pool").swap(batch[f"fake_{domain}"], self.rng),
            }
            if self.recipe.penalty_weight:
                share = float(self.rng.random())
                queued = self.memory(domain, "fake").held.lerp(self.memory(domain, "real").held, share)
                mixed = images["fake"].lerp(images["real"], share)
                terms[f"penalty_{domain}"] = gradient_penalty(lambda x, c=critic, q=queued: c(x, q)[0], mixed)  # type: ignore[misc]
            for kind, target in (("real", 1), ("fake", 0)):
                scores, features = critic(images[kind], self.memory(domain, kind).held)
                self.memory(domain, kind).push(features)
                terms[f"{kind}_{domain}"] = least_squares_loss(scores, target) / 2
        return terms
