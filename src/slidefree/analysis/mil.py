"""Training gated-attention classifiers, one for each fold, on bags streamed from disk."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slidefree.analysis.cohort import Bag, streamed
from slidefree.analysis.folds import Fold
from slidefree.errors import InputError, check_positive, check_seed
from slidefree.inference.loading import default_device
from slidefree.models import AttentionMilConfig, AttentionMilModel
from slidefree.models.mil.modeling_mil import GatedAttention, pooled
from slidefree.progress import progress
from slidefree.training.schedules import cosine

BLOCK = 2048  # Tiles in one pass, where a whole bag is scored.
WEIGHT_DECAY = 1e-5
IGNORED = 1e12  # A scale that leaves nothing of a feature.


@dataclass(frozen=True, kw_only=True)
class MilSettings:
    folds: int = 5
    epochs: int = 20
    lr: float = 1e-4
    max_tiles: int = 1024
    seed: int = 0

    def __post_init__(self) -> None:
        check_positive(epochs=self.epochs, lr=self.lr)
        check_seed(self.seed)
        for name, least in (("folds", 2), ("max_tiles", 8)):
            if getattr(self, name) < least:
                raise InputError(f"--{name.replace('_', '-')} is {getattr(self, name)}; give {least} or more.")


@dataclass(frozen=True, eq=False)
class Case:
    bag: Bag
    label: int
    patient: str


def sample_tiles(known: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`count` tiles of a bag, and the log of how many each stands for, so that attention sums stay unbiased.

    A quarter are those with the highest `known` scores, so that a rare tumour, once met, is seen in every step.
    """
    sure = count // 4
    order = np.argpartition(-known, sure)
    chosen = np.concatenate([order[:sure], rng.choice(order[sure:], count - sure, replace=False)])
    stands_for = math.log((len(known) - sure) / (count - sure))
    return chosen, np.repeat(np.array([0, stands_for], np.float32), [sure, count - sure])


@torch.no_grad()
def _whole(network: GatedAttention, features: np.ndarray) -> tuple[Tensor, Tensor]:
    parts = [network.eval()(block.to(network.mean.device)) for block in torch.from_numpy(features).split(BLOCK)]
    scores, logits = map(torch.cat, zip(*parts, strict=True))
    return scores, pooled(scores, logits)


class _Learner:
    def __init__(self, config: AttentionMilConfig, cases: Sequence[Case], fold: Fold, settings: MilSettings) -> None:
        self.fold, self.settings, self.network = fold, settings, GatedAttention(config).to(default_device())
        own = [case for case in cases if case.patient in fold.train]
        mean, square = np.mean([case.bag.moments for case in own], 0)
        deviation = np.sqrt((square - mean**2).clip(0))
        self.network.mean.copy_(torch.from_numpy(mean))
        # A feature that hardly varies in training must not explode on a new slide.
        self.network.scale.copy_(torch.from_numpy(deviation.clip(0.1 * deviation.mean() or 1)))
        self.network.scale[: own[0].bag.file.layout_size] = IGNORED  # Where things lie in a tile is no diagnosis.
        counts = np.bincount([case.label for case in own], minlength=config.num_labels)
        self.class_weights = len(own) / config.num_labels / counts.clip(1)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        self.known = {case: np.full(len(case.bag), -np.inf, np.float32) for case in own}
        self.levels: dict[Case, Tensor] = {}
        self.best: tuple[float, GatedAttention] = math.inf, self.network

    def _loss(self, logits: Tensor, case: Case) -> Tensor:
        return -F.log_softmax(logits, -1)[case.label] * self.class_weights[case.label]

    def step(self, case: Case, features: np.ndarray, lr: float, rng: np.random.Generator) -> None:
        device = self.network.mean.device
        if len(features) <= self.settings.max_tiles:
            scores, logits = self.network.train()(torch.from_numpy(features).to(device))
        else:
            chosen, log_counts = sample_tiles(self.known[case], self.settings.max_tiles, rng)
            scores, logits = self.network.train()(torch.from_numpy(features[chosen]).to(device))
            self.known[case][chosen] = scores.detach().cpu().numpy()
            scores = scores + torch.from_numpy(log_counts).to(device)
        self.levels[case] = scores.detach().logsumexp(0) - math.log(len(features))
        self._loss(pooled(scores, logits), case).backward()
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()

    def end_epoch(self, cases: Sequence[Case]) -> None:
        self.network.usual_score.copy_(torch.stack(list(self.levels.values())).median())
        if held := [case for case in cases if case.patient in self.fold.validation]:
            bags = zip(held, streamed(case.bag for case in held), strict=True)
            loss = sum(float(self._loss(_whole(self.network, features)[1], case)) for case, features in bags)
            if loss < self.best[0]:
                self.best = loss, copy.deepcopy(self.network)


def train_members(
    config: AttentionMilConfig, cases: Sequence[Case], folds: Sequence[Fold], settings: MilSettings
) -> AttentionMilModel:
    """A model with one member for each fold. They learn in step, so an epoch reads each file once for all of them."""
    rng, training = np.random.default_rng(settings.seed), [c for c in cases if any(c.patient in f.train for f in folds)]
    with torch.random.fork_rng(), progress("Training", settings.epochs * len(training), "slide") as advance:
        torch.manual_seed(settings.seed)
        learners = [_Learner(config, cases, fold, settings) for fold in folds]
        for epoch in range(settings.epochs):
            order = [training[i] for i in rng.permutation(len(training))]
            for i, (case, features) in enumerate(zip(order, streamed(case.bag for case in order), strict=True)):
                lr = cosine(settings.lr, 0, (epoch + i / len(order)) / settings.epochs)
                for learner in learners:
                    if case.patient in learner.fold.train:
                        learner.step(case, features, lr, rng)
                advance(1)
            for learner in learners:
                learner.end_epoch(cases)
    return assembled(config, [learner.best[1] for learner in learners])


def assembled(config: AttentionMilConfig, members: Sequence[torch.nn.Module]) -> AttentionMilModel:
    config = copy.deepcopy(config)
    config.num_members = len(members)
    with torch.device("meta"):
        model = AttentionMilModel(config)
    model.members = torch.nn.ModuleList(members)
    return model.eval()


@dataclass(frozen=True)
class Reading:
    """What a model makes of one slide."""

    probabilities: np.ndarray  # (K,)
    attention: np.ndarray  # (N,)
    evidence: np.ndarray  # (N, K)


@torch.no_grad()
def read_slide(model: AttentionMilModel, features: np.ndarray) -> Reading:
    output = model(torch.from_numpy(features)[None].to(model.device))
    # In float64, so that confident slides keep their order and do not tie at 1.
    parts = output.logits[0].double().softmax(-1), output.attention[0], output.evidence[0]
    return Reading(*(part.cpu().numpy() for part in parts))


def held_out_readings(model: AttentionMilModel, cases: Sequence[Case], folds: Sequence[Fold]) -> dict[Case, Reading]:
    """Each test slide, as read by the one member that never saw its patient."""
    alone = [assembled(model.config, [member]) for member in model.members]
    judges = {patient: judge for judge, fold in zip(alone, folds, strict=True) for patient in fold.test}
    tested = [case for case in cases if case.patient in judges]
    bags = zip(tested, streamed(case.bag for case in tested), strict=True)
    return {case: read_slide(judges[case.patient], features) for case, features in bags}
