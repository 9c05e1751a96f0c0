"""What all of a stainer's objectives share."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from slidefree.training.loop import Figures, Objective
from slidefree.training.stainer.crops import Crops
from slidefree.training.stainer.losses import guidance_loss
from slidefree.training.stainer.networks import Networks
from slidefree.training.stainer.pairs import TARGET_CHANNELS
from slidefree.training.stainer.recipes import STAGES

Batch = dict[str, Tensor]  # `a` and `b`, and what one turn leaves for the next.
Terms = dict[str, Tensor]


def spread_of(stain: Tensor) -> Terms:
    return {"spread": stain.detach().std((2, 3)).max()}


class StainerStage(Objective):
    def __init__(self, networks: Networks, crops: Crops, name: str) -> None:
        self.networks, self.state, self.recipe, self.crops = networks, networks, networks.recipe, crops
        self.name, self.index = name, STAGES.index(name)
        self.steps = self.recipe.steps[self.index]

    def batch(self, index: int, rank: int, processes: int) -> Batch:
        return self.crops(self.index, index, self.recipe.batch_size[self.index], rank, processes)

    def on_device(self, batch: Batch, name: str) -> Tensor:
        return batch[name].to(self.networks.best_score.device).contiguous(memory_format=self.networks.layout)

    def run(self, network: nn.Module, images: Tensor, **options: Any) -> Any:
        if self.recipe.gradient_checkpointing:
            return checkpoint(network, images, use_reentrant=False, **options)
        return network(images, **options)

    def generate(
        self,
        direction: str,
        images: Tensor,
        *,
        real_phase: bool = False,
        features: bool = False,
        context: Batch | None = None,
    ) -> Any:
        """Real phase images get the fused style, and the neighbouring slices in the batch `context`."""
        options: dict[str, Any] = {}
        if self.recipe.network == "uvcgan2":
            options = {"fuse_style": real_phase, "output_hidden_states": features}
        if context is not None and "context" in context:
            options["context_values"] = self.on_device(context, "context")
        return self.run(self.networks.generators[direction], images, **options)

    def guidance(self, batch: Batch, rim_weight: float = 0) -> Terms:
        inputs, target = self.on_device(batch, "pairs").tensor_split([-TARGET_CHANNELS], 1)
        context = {"context": inputs[:, 1:]} if inputs.shape[1] > 1 else None
        stain = self.generate("ab", self.crops.processor.stack(inputs[:, 0]), real_phase=True, context=context).images
        return {"guidance": guidance_loss(stain, target, rim_weight)} | spread_of(stain)

    def adam(self, module: nn.Module, lr: float) -> torch.optim.Optimizer:
        group = {"params": list(module.parameters()), "peak_lr": lr}
        return torch.optim.AdamW([group], lr, self.recipe.betas, weight_decay=self.recipe.weight_decay, fused=True)

    def before_step(self, step: int) -> Figures:
        share = min(1, (1 - step / self.steps) / self.recipe.decay_share) if self.recipe.decay_share else 1
        for phase in self.phases:
            for group in phase.optimizer.param_groups:
                group["lr"] = share * group["peak_lr"]
        return {"stage": 2, "lr": share * self.recipe.lr}

    def after_step(self, step: int, figures: Figures) -> str | None:
        self.networks.update_average(step)
        spread = figures.get(f"{self.phases[0].name}/spread", 1)
        blank = step > self.steps / 10 and spread < 1e-3  # A fresh generator starts out flat.
        return "every stained tile is one flat colour" if blank else None
