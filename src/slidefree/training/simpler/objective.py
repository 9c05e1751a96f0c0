"""One stage of the curriculum. Each keeps the losses before it and adds its own (Eq. 5)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slidefree.data.paired_tiles import PairedTiles
from slidefree.inference.precision import autocast, resolve_precision
from slidefree.models.simpler.passes_simpler import encode
from slidefree.training.distributed import gather_with_gradient, mean_over_processes
from slidefree.training.loop import Figures, Objective, Phase
from slidefree.training.schedules import cosine, linear, warm_cosine
from slidefree.training.simpler.batches import PairBatches
from slidefree.training.simpler.losses import (
    dino_loss,
    domain_loss,
    nt_xent_loss,
    reconstruction_loss,
    standardized,
    teacher_targets,
)
from slidefree.training.simpler.networks import Networks
from slidefree.training.simpler.recipes import SimplerRecipe

TEMPERATURE_WARMUP, FROZEN_PROTOTYPES = 0.3, 0.01  # Shares of stage 1, as in DINOv2.
MAX_PATCHES = 48  # Per crop, in the patch-wise contrastive term.


class SimplerStage(Objective):
    def __init__(self, networks: Networks, tiles: PairedTiles, recipe: SimplerRecipe, stage: int) -> None:
        self.name, self.steps, self.state = f"stage{stage}", recipe.steps[stage - 1], networks
        self.networks, self.recipe, self.stage = networks, recipe, stage
        self.batches = PairBatches(tiles, networks.processor, recipe, stage)
        student = networks.student.train()
        for added_in, head in enumerate(student.heads(), 1):
            head.requires_grad_(added_in <= stage)
        groups: dict[tuple[float, bool], list[Tensor]] = {}
        for name, parameter in student.named_parameters():
            if parameter.requires_grad:
                pretrained = name.startswith("dinov2.") and not recipe.lora_rank
                decays = parameter.ndim in (2, 4)  # Not biases, norms, tokens or positions.
                groups.setdefault((1.0 if pretrained else recipe.head_lr_scale, decays), []).append(parameter)
        self.optimizer = torch.optim.AdamW(
            [{"params": members, "lr_scale": scale, "decays": decays} for (scale, decays), members in groups.items()],
            fused=True,
        )
        self.phases = [Phase("train", student, self.optimizer, self.losses, recipe.clip_norm)]
        self.teacher_means: list[Tensor] = []
        self.schedule: Figures = {}

    def batch(self, index: int, rank: int, processes: int) -> Any:
        return self.batches(index, rank, processes)

    def before_step(self, step: int) -> Figures:
        recipe, progress = self.recipe, step / self.steps
        overall = (sum(recipe.steps[: self.stage - 1]) + step) / sum(recipe.steps)
        self.schedule = {
            "stage": self.stage,
            "lr": warm_cosine(recipe.peak_lr[self.stage - 1], recipe.final_lr, step, self.steps, recipe.warmup),
            "weight_decay": cosine(*recipe.weight_decay, overall),
            "teacher_momentum": cosine(*recipe.teacher_momentum, progress),
            "teacher_temperature": linear(
                *recipe.teacher_temperature, progress / TEMPERATURE_WARMUP if self.stage == 1 else 1
            ),
            "reversal": 2 / (1 + math.exp(-10 * progress)) - 1 if self.stage == 2 else 1.0,  # Ganin et al.'s ramp.
        }
        prototypes = self.networks.student.dino_head.prototypes.weight
        self.held = prototypes.detach().clone() if self.stage == 1 and progress < FROZEN_PROTOTYPES else None
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule["lr"] * group["lr_scale"]
            group["weight_decay"] = self.schedule["weight_decay"] * group["decays"]
        return dict(self.schedule)

    def losses(self, student: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> dict[str, Tensor]:
        recipe, networks, device = self.recipe, self.networks, self.networks.centre.device
        he, sim, draws = (part.to(device, non_blocking=True) for part in batch)
        views = networks.processor.augment(he, sim, networks.augmentation, draws)
        with torch.no_grad(), autocast(resolve_precision(recipe.precision, device), device):
            embeddings = encode(networks.teacher["dinov2"], views.global_views.flatten(0, 1), class_only=True)[:, 0]
            logits = networks.teacher["dino_head"](embeddings).float()
        self.teacher_means.append(torch.cat([logits, embeddings, embeddings.float().square()], 1).mean(0))
        targets = teacher_targets(logits, networks.centre, self.schedule["teacher_temperature"])
        output = student(views.global_views, views.local_views, stage=self.stage, reversal=self.schedule["reversal"])

        terms = {
            "dino": dino_loss(output.dino_logits, targets.unflatten(0, (2, -1)), temperature=recipe.student_temperature)
        }
        weights = {"dino": recipe.dino_weight[self.stage - 1]}
        if self.stage >= 2:
            terms["domain"], weights["domain"] = domain_loss(output.domain_logits), recipe.domain_weight
        if self.stage >= 3:
            terms["contrastive"] = self._contrast(output.projections[:, :, None], raw=not recipe.projection_size)
            weights["contrastive"] = recipe.contrastive_weight
            if recipe.patch_weight:
                terms["patches"], weights["patches"] = self._contrast(output.patches, raw=True), recipe.patch_weight
        if self.stage >= 4:
            terms["reconstruction"] = reconstruction_loss(output.reconstructions, views.targets)
            weights["reconstruction"] = recipe.reconstruction_weight
        total = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
        return terms | {"loss": total} | _health(embeddings, targets)

    def _contrast(self, tokens: Tensor, *, raw: bool) -> Tensor:
        """NT-Xent between the same one of (views, 2B, T, D) tokens in both modalities, over all processes' pairs."""
        if tokens.shape[2] > MAX_PATCHES:  # The loss's cost grows with the square of their number.
            tokens = tokens[:, :, torch.linspace(0, tokens.shape[2] - 1, MAX_PATCHES).long()]
        gathered = gather_with_gradient(tokens.unflatten(1, (2, -1)).permute(2, 3, 0, 1, 4)).flatten(0, 1)
        views = (standardized(gathered) if raw else gathered).unbind(1)  # Each (B T, modality, D).
        temperature = self.recipe.contrastive_temperature
        return torch.stack([nt_xent_loss(*view.unbind(1), temperature=temperature) for view in views]).mean()

    @torch.no_grad()
    def after_step(self, step: int, figures: Figures) -> str | None:
        networks = self.networks
        if self.held is not None:
            networks.student.dino_head.prototypes.weight.copy_(self.held)
        learning = {name: p for name, p in networks.student.named_parameters() if p.requires_grad}
        followers = {name: p for name, p in networks.teacher.named_parameters() if name in learning}
        torch._foreach_lerp_(
            list(followers.values()), [learning[name] for name in followers], 1 - self.schedule["teacher_momentum"]
        )
        means = mean_over_processes(torch.stack(self.teacher_means).mean(0))
        centre, moments = means.split([len(networks.centre), networks.moments.numel()])
        networks.centre.lerp_(centre, 1 - self.recipe.centre_momentum)
        networks.moments.lerp_(moments.view(2, -1), max(0.1, 1 / (step + 1)))
        self.teacher_means.clear()

        if self.stage == 1 and step < self.recipe.warmup * self.steps:  # A random network starts out looking collapsed.
            return None
        signs = {
            "all tiles get the same embedding": figures["train/embedding_spread"] < 1e-3,
            "the teacher's output is uniform, and the DINO loss is stuck at ln K": figures["train/teacher_entropy"]
            > 0.9999,
            "one prototype wins for every tile": figures["train/winner_share"] == 1,
        }
        return next((sign for sign, seen in signs.items() if seen), None)


def _health(embeddings: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The figures that show a collapse. The entropy is a share of its maximum."""
    winners = targets.argmax(-1)
    return {
        "embedding_spread": F.normalize(embeddings.float(), dim=-1).std(0).norm(),
        "teacher_entropy": torch.special.entr(targets).sum(-1).mean() / math.log(max(targets.shape[-1], 2)),
        "winner_share": (winners[:, None] == winners).float().mean(1).max(),
    }
