"""The slide classifier."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from .configuration_mil import AttentionMilConfig


@dataclass
class AttentionMilOutput(ModelOutput):
    """For B bags of N tiles, and K classes.

    Args:
        logits: (B, K).
        attention: (B, N), which sums to one in each bag. It shows where the model looked, not what it saw.
        evidence: (B, N, K): the log odds of each class if the slide held this tile alone, faded where the tile
            draws less attention than an average training tile. It depends on no other tile, so all slides share
            one scale.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    attention: Tensor | None = None
    evidence: Tensor | None = None


class GatedAttention(nn.Module):
    mean: Tensor  # Of the training features.
    scale: Tensor
    usual_score: Tensor  # log mean exp of the scores, in the median training slide.

    def __init__(self, config: AttentionMilConfig) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(config.feature_size))
        self.register_buffer("scale", torch.ones(config.feature_size))
        self.register_buffer("usual_score", torch.zeros(()))
        self.project = nn.Linear(config.feature_size, config.hidden_size)
        self.gates = nn.Linear(config.hidden_size, 2 * config.attention_size)
        self.score = nn.Linear(config.attention_size, 1, bias=False)  # A softmax ignores a bias.
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each tile's score s = w (tanh(V h) * sigmoid(U h)), and its own logits.

        The classifier is linear, so a bag's logits are its tiles', weighted by softmax(s).
        """
        hidden = self.dropout(F.relu(self.project((features - self.mean) / self.scale)))
        content, gate = self.gates(hidden).chunk(2, -1)
        return self.score(content.tanh() * gate.sigmoid())[..., 0], self.classifier(hidden)


def pooled(scores: Tensor, tile_logits: Tensor) -> Tensor:
    """A bag's (..., K) logits, from (..., N) scores and (..., N, K) logits."""
    return (scores.softmax(-1)[..., None] * tile_logits).sum(-2)


class AttentionMilModel(PreTrainedModel):
    """Classifies slides from their tiles' features.

    Example:
        >>> model = AttentionMilModel.from_pretrained(folder)
        >>> model(features[None]).logits.softmax(-1)
    """

    config: AttentionMilConfig
    main_input_name = "features"

    def __init__(self, config: AttentionMilConfig) -> None:
        super().__init__(config)
        self.members = nn.ModuleList(GatedAttention(config) for _ in range(config.num_members))
        self.post_init()

    def forward(self, features: Tensor, mask: Tensor | None = None, labels: Tensor | None = None) -> AttentionMilOutput:
        """Classify (B, N, D) bags. The (B, N) `mask` is false on padding."""
        present = features.new_ones(features.shape[:-1], dtype=torch.bool) if mask is None else mask.bool()
        if not present.any(-1).all():
            raise ValueError("A bag has no tiles. Leave that slide out.")
        scores, tile_logits = map(torch.stack, zip(*(member(features) for member in self.members), strict=True))
        scores = scores.masked_fill(~present, -torch.inf)
        logits = pooled(scores, tile_logits).mean(0)

        itself = torch.eye(logits.shape[-1], dtype=torch.bool, device=logits.device)
        log_odds = tile_logits - tile_logits[..., None, :].masked_fill(itself, -torch.inf).logsumexp(-1)
        heed = torch.stack([(s - member.usual_score).sigmoid() for s, member in zip(scores, self.members, strict=True)])
        return AttentionMilOutput(
            loss=None if labels is None else F.cross_entropy(logits, labels),
            logits=logits,
            attention=scores.softmax(-1).mean(0),
            evidence=(heed[..., None] * log_odds).mean(0),
        )


AttentionMilModel.register_for_auto_class("AutoModel")
