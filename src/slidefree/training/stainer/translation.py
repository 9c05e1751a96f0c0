"""Unpaired translation between phase (A) and H&E (B): the paper's method, UVCGANv2, CycleGAN and STABLE.

A step takes six generator passes: two for each cycle, and two for identity. The content and style losses reuse the
cycles' features. Each pair of passes is back-propagated at once, so memory holds two and not six.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slidefree.training.distributed import mean_over_processes
from slidefree.training.loop import Figures, Phase
from slidefree.training.schedules import cosine
from slidefree.training.stainer.crops import Crops
from slidefree.training.stainer.losses import (
    content_loss,
    gradient_penalty,
    least_squares_loss,
    polarity_loss,
    style_loss,
)
from slidefree.training.stainer.networks import Networks
from slidefree.training.stainer.stage import Batch, StainerStage

Terms = dict[str, Tensor]
CONTENT_SCALES = 0, 1, 2, -1  # The three finest skips, and the bottleneck.


class Translation(StainerStage):
    def __init__(self, networks: Networks, crops: Crops) -> None:
        super().__init__(networks, crops, "translate")
        recipe, self.styled = self.recipe, self.recipe.network == "uvcgan2"
        generating: list[Any] = [
            partial(self.cycle, "b"),
            partial(self.cycle, "a"),
            *[self.identity] * bool(recipe.identity_weight),
        ]
        self.phases = [
            Phase(name, group, self.adam(group, lr), [partial(self.weighted, part) for part in parts])
            for name, group, lr, parts in (
                ("generator", networks.generators, recipe.lr, generating),
                ("discriminator", networks.discriminators, recipe.discriminator_lr, [self.discriminate]),
            )
        ]
        self.weights = {
            name: getattr(recipe, f"{name}_weight") for name in ("cycle", "identity", "content", "style", "penalty")
        }

    def before_step(self, step: int) -> Figures:
        recipe, progress = self.recipe, step / max(self.steps - 1, 1)
        self.rng = np.random.default_rng([recipe.seed, step])  # The same in every process.
        self.weights["polarity"] = cosine(recipe.polarity_weight, 0, progress)
        fusion = cosine(*recipe.fusion, progress)
        if self.styled:
            self.networks.generators["ab"].get_buffer("fusion_weight").fill_(fusion)
        return super().before_step(step) | {"fusion": fusion}

    def weighted(self, part: Callable[[Batch], Terms], group: nn.Module, batch: Batch) -> Terms:
        self.networks.discriminators.requires_grad_(part == self.discriminate)
        terms = dict(group(partial(part, batch)))
        weights = {name: self.weights.get(name.partition("_")[0], 1) for name in terms if name != "spread"}
        return terms | {"loss": torch.stack([weight * terms[name] for name, weight in weights.items()]).sum()}

    def generate(self, direction: str, images: Tensor, *, real_phase: bool = False, features: bool = True) -> Any:
        options = {"fuse_style": real_phase, "output_hidden_states": features} if self.styled else {}
        return self.run(self.networks.generators[direction], images, **options)

    def cycle(self, home: str, batch: Batch) -> Terms:
        """There and back again. B goes first, as it gives the prototype and the style target."""
        recipe, away, real = self.recipe, "ab"[home == "a"], self.on_device(batch, home)
        there = self.generate(home + away, real, real_phase=home == "a")
        back = self.generate(away + home, there.images)
        batch[f"fake_{away}"] = there.images.detach()
        scores = self.networks.discriminators[away](there.images, self.memory(away, "fake").held)[0]
        terms = {f"adversarial_{away}": least_squares_loss(scores, 1), f"cycle_{home}": F.l1_loss(back.images, real)}
        if recipe.content_weight and recipe.network != "cyclegan":
            terms[f"content_{home}"] = self._content(home, there.hidden_states, back.hidden_states)
        if self.styled and home == "b":
            batch["style"] = there.style.detach()
            self._update_prototype(batch["style"])
        if self.styled and home == "a" and recipe.style_weight:
            terms["style"] = style_loss(back.style, batch["style"])
        if home == "a":
            terms["spread"] = there.images.detach().std((2, 3)).max()
            if recipe.polarity_weight:
                terms["polarity"] = polarity_loss(
                    real, there.images, flattened=self.crops.processor.background != "none"
                )
        return terms

    def _content(self, home: str, real: tuple[Tensor, ...], translated: tuple[Tensor, ...]) -> Tensor:
        if not self.styled:  # STABLE's information loss pulls only the H&E encoder's output.
            pulled, target = (translated, real) if home == "a" else (real, translated)
            return content_loss(pulled, target, real[0].shape[1])
        pulled, target = (real, translated) if self.recipe.content_target == "translated" else (translated, real)
        return content_loss(
            [pulled[k] for k in CONTENT_SCALES], [target[k] for k in CONTENT_SCALES], self.recipe.content_channels
        )

    def _update_prototype(self, styles: Tensor) -> None:
        seen, momentum = self.networks.styles_seen, self.recipe.prototype_momentum
        share = 1 / (seen + 1) if momentum == 1 else torch.where(seen > 0, 1 - momentum, 1.0)
        self.networks.generators["ab"].get_buffer("style_prototype").lerp_(
            mean_over_processes(styles.float().mean(0)), share
        )
        seen += 1

    def identity(self, batch: Batch) -> Terms:
        reals = {direction: self.on_device(batch, direction[1]) for direction in ("ba", "ab")}
        return {
            f"identity_{direction[1]}": F.l1_loss(self.generate(direction, real, features=False).images, real)
            for direction, real in reals.items()
        }

    def memory(self, domain: str, kind: str) -> Any:
        return self.networks.memories[domain].get_submodule(kind)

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

    def after_step(self, step: int, figures: Figures) -> str | None:
        super().after_step(step, figures)
        blank = step > self.steps / 10 and figures["generator/spread"] < 1e-3  # A fresh generator starts out flat.
        return "every stained tile is one flat colour" if blank else None
