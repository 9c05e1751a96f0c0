"""Unpaired translation between phase (A) and H&E (B): the paper's method, UVCGANv2, CycleGAN and STABLE.

A step takes six generator passes: two for each cycle, and two for identity. The content and style losses reuse the
cycles' features. Each pair of passes is back-propagated at once, so memory holds two and not six.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from slidefree.training.distributed import mean_over_processes
from slidefree.training.loop import Figures
from slidefree.training.schedules import cosine
from slidefree.training.stainer.adversarial import Adversarial
from slidefree.training.stainer.crops import Crops
from slidefree.training.stainer.losses import content_loss, polarity_loss, style_loss
from slidefree.training.stainer.networks import Networks
from slidefree.training.stainer.stage import Batch, Terms

CONTENT_SCALES = 0, 1, 2, -1  # The three finest skips, and the bottleneck.


class Translation(Adversarial):
    def __init__(self, networks: Networks, crops: Crops) -> None:
        recipe, self.styled = networks.recipe, networks.recipe.network == "uvcgan2"
        parts: list[Any] = [partial(self.cycle, "b"), partial(self.cycle, "a")]
        pairs = recipe.pair_batch_size if crops.pairs else int(recipe.blank_share > 0)
        super().__init__(networks, crops, parts + [self.identity] * bool(recipe.identity_weight), pairs)
        if not crops.pairs:  # One blank crop then stands for its share of a batch. Any heavier, it bleaches dim nuclei.
            self.weights["guidance"] *= recipe.blank_share / 10

    def before_step(self, step: int) -> Figures:
        fusion = cosine(*self.recipe.fusion, step / max(self.steps - 1, 1))
        if self.styled:
            self.networks.generators["ab"].get_buffer("fusion_weight").fill_(fusion)
        return super().before_step(step) | {"fusion": fusion}

    def cycle(self, home: str, batch: Batch) -> Terms:
        """There and back again. B goes first, as it gives the prototype and the style target."""
        recipe, away, real = self.recipe, "ab"[home == "a"], self.on_device(batch, home)
        context = batch if home == "a" else None
        there = self.generate(home + away, real, real_phase=home == "a", features=True, context=context)
        back = self.generate(away + home, there.images, features=True)
        terms = self.fooling(away, there.images, batch) | {f"cycle_{home}": F.l1_loss(back.images, real)}
        if recipe.content_weight and there.hidden_states:
            terms[f"content_{home}"] = self._content(home, there.hidden_states, back.hidden_states)
        if self.styled and home == "b":
            batch["style"] = there.style.detach()
            self._update_prototype(batch["style"])
        if self.styled and home == "a" and recipe.style_weight:
            terms["style"] = style_loss(back.style, batch["style"])
        if home == "a" and recipe.polarity_weight and not self.crops.pairs:
            flattened = self.crops.processor.background != "none"
            terms["polarity"] = polarity_loss(real, there.images, flattened=flattened)
        if home == "a" and self.pairs:
            terms["guidance"] = self.guidance(batch)["guidance"]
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
            f"identity_{direction[1]}": F.l1_loss(self.generate(direction, real).images, real)
            for direction, real in reals.items()
        }
