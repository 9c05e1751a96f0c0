"""One stage of the curriculum. Each keeps the losses before it and adds its own (Eq. 5)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slidefree.data.paired_tiles import PairedTiles
from slidefree.inference.loading import default_device
from slidefree.inference.precision import autocast, choose_attention, resolve_precision
from slidefree.models.simpler.passes_simpler import crown, stem
from slidefree.training.distributed import mean_over_processes
from slidefree.training.loop import Figures, Objective, Phase
from slidefree.training.schedules import cosine, linear, warm_cosine
from slidefree.training.simpler.alignment import alignment_terms, keep_loss
from slidefree.training.simpler.batches import PairBatches
from slidefree.training.simpler.losses import (
    dino_loss,
    domain_loss,
    focus_loss,
    reconstruction_loss,
    teacher_targets,
)
from slidefree.training.simpler.networks import Networks
from slidefree.training.simpler.recipes import SimplerRecipe

TEMPERATURE_WARMUP, FROZEN_PROTOTYPES = 0.3, 0.01  # Shares of stage 1, as in DINOv2.
LAYOUT_LR_SCALE = 50.0  # It is two linear maps, which start from nothing.


class SimplerStage(Objective):
    def __init__(self, networks: Networks, tiles: PairedTiles, recipe: SimplerRecipe, stage: int) -> None:
        self.name, self.steps, self.state = f"stage{stage}", recipe.steps[stage - 1], networks
        self.networks, self.recipe, self.stage = networks, recipe, stage
        self.batches = PairBatches(tiles, networks.processor, recipe, stage)
        student = networks.student.train()
        for added_in, head in enumerate(student.heads(), 1):
            head.requires_grad_(added_in <= stage)
        for head in filter(None, (student.layout, student.transfer_head)):
            head.requires_grad_(stage >= 3)
        device, starts = default_device(), [networks.transfer.start] if networks.transfer else []
        for backbone in (student.dinov2, networks.teacher["dinov2"], *starts):
            choose_attention(backbone, resolve_precision(recipe.precision, device), device)
        groups: dict[tuple[float, bool], list[Tensor]] = {}
        for name, parameter in student.named_parameters():
            if parameter.requires_grad:
                pretrained = name.startswith("dinov2.") and not recipe.lora_rank
                decays = parameter.ndim in (2, 4)  # Not biases, norms, tokens or positions.
                scale = LAYOUT_LR_SCALE if name.startswith("layout.") else 1.0 if pretrained else recipe.head_lr_scale
                groups.setdefault((scale, decays), []).append(parameter)
        self.optimizer = torch.optim.AdamW(
            [{"params": members, "lr_scale": scale, "decays": decays} for (scale, decays), members in groups.items()],
            betas=(0.9, recipe.beta2),
            fused=True,
        )
        self.phases = [Phase("train", student, self.optimizer, [self.losses], recipe.clip_norm)]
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

    def losses(self, student: nn.Module, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
        recipe, networks, device = self.recipe, self.networks, self.networks.centre.device
        he, sim, draws, slides = (part.to(device, non_blocking=True) for part in batch)
        views = networks.processor.augment(he, sim, networks.augmentation, draws)
        frozen, reversal = networks.frozen, self.schedule["reversal"]
        output = student(views.global_views, views.local_views, stage=self.stage, reversal=reversal, frozen=frozen)

        def unlearning(backbone: nn.Module, side: slice, **options: Any) -> Tensor:
            """Another copy of the encoder on some of each global view's tiles."""
            shared = output.stems.unflatten(0, (2, -1))[:, side].flatten(0, 1)
            tokens = shared if frozen else stem(backbone, views.global_views[:, side].flatten(0, 1), 0)
            return crown(backbone, tokens, frozen, **options).tokens.float()

        with torch.no_grad(), autocast(resolve_precision(recipe.precision, device), device):
            layout = getattr(networks.teacher, "layout", None)
            embeddings = unlearning(networks.teacher["dinov2"], slice(None), class_only=True, layout=layout)[:, 0]
            logits = networks.teacher["dino_head"](embeddings).float()
            if transfer := networks.transfer if self.stage >= 3 else None:
                originals = unlearning(transfer.start.to(device), slice(len(he))).unflatten(0, (2, -1))
                lessons = transfer.targets(he, slides, draws, recipe.global_area, math.isqrt(originals.shape[2] - 1))
        self.teacher_means.append(torch.cat([logits, embeddings, embeddings.square()], 1).mean(0))
        targets = teacher_targets(logits, networks.centre, self.schedule["teacher_temperature"])

        terms = {
            "dino": dino_loss(output.dino_logits, targets.unflatten(0, (2, -1)), temperature=recipe.student_temperature)
        }
        if self.stage >= 2:
            terms["domain"] = domain_loss(output.domain_logits)
        if self.stage >= 3:
            terms |= alignment_terms(output, recipe, networks.aligned, networks.student.config.layout_size)
            if output.looks is not None:
                terms["focus"] = focus_loss(output.looks)
        if transfer:
            terms["keep"] = keep_loss(output.tokens[:, : len(he)], originals, networks.aligned)
            terms["transfer"] = transfer.loss(output.guesses, lessons)
        if self.stage >= 4:
            terms["reconstruction"] = reconstruction_loss(output.reconstructions, views.targets)
        weights = {name: getattr(recipe, f"{name}_weight") for name in terms} | {
            "dino": recipe.dino_weight[self.stage - 1]
        }
        total = torch.stack([weights[name] * term for name, term in terms.items()]).sum()
        return terms | {"loss": total} | _health(embeddings, targets)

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
