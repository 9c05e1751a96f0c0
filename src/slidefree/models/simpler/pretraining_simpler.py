"""The SIMPLER encoder with the heads of its four training stages."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Dinov2Model, Dinov2PreTrainedModel
from transformers.utils import ModelOutput

from .configuration_simpler import SimplerConfig
from .passes_simpler import crown, stem


@dataclass
class SimplerPreTrainingOutput(ModelOutput):
    """For V views of 2B tiles. A head that its stage has not reached gives None.

    Args:
        dino_logits: (V, 2B, K), the global views first.
        domain_logits: (2, 2B, 2), of the global views.
        projections: (2, 2B, P), of the global views.
        tokens: (2, 2B, 1 + T, D), the class and patch tokens of the global views.
        stems: (4B, 1 + T, D), the global views' tokens after the frozen blocks.
        looks: (4B, regions, 1 + T), the log attention of the layout's regions, if the student has a layout head.
        guesses: (2, B, 1 + T, D), what the slide-free tokens make of their H&E, if the student has a transfer head.
        reconstructions: (2B, 3, S, S): the first global view of each tile, drawn from its partner's patch tokens.
    """

    dino_logits: Tensor | None = None
    domain_logits: Tensor | None = None
    projections: Tensor | None = None
    reconstructions: Tensor | None = None
    tokens: Tensor | None = None
    stems: Tensor | None = None
    looks: Tensor | None = None
    guesses: Tensor | None = None


def reverse_gradient(x: Tensor, strength: float) -> Tensor:
    """The identity, whose gradient is multiplied by -strength."""
    return x.detach() - strength * (x - x.detach())


class DinoHead(nn.Module):
    """Cosines between a tile's code and learned prototypes."""

    def __init__(self, config: SimplerConfig) -> None:
        super().__init__()
        width, code = config.head_size, min(256, config.head_size)
        self.mlp = nn.Sequential(
            nn.Linear(config.hidden_size, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, code)
        )
        self.prototypes = nn.Linear(code, config.num_prototypes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.normalize(self.mlp(x), dim=-1), F.normalize(self.prototypes.weight, dim=-1))


def _decoder(config: SimplerConfig) -> nn.Sequential:
    """Four doublings, from a grid of patch tokens to pixels."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([config.hidden_size, *(config.decoder_width >> i for i in range(3)), 3]):
        layers += [
            nn.ConvTranspose2d(inputs, outputs, 4, 2, 1),
            nn.GroupNorm(max(1, outputs // 16), outputs),
            nn.GELU(),
        ]
    return nn.Sequential(*layers[:-2])


class SimplerForPreTraining(Dinov2PreTrainedModel):
    """The student. It loads any SIMPLER or DINOv2 folder, and draws the heads that the folder lacks."""

    config: SimplerConfig

    def __init__(self, config: SimplerConfig) -> None:
        super().__init__(config)
        size, width = config.hidden_size, config.head_size // 2
        self.dinov2 = Dinov2Model(config)
        self.dino_head = DinoHead(config)
        self.domain_head = nn.Sequential(
            *(nn.Linear(size, width), nn.ReLU(), nn.Dropout(0.5)),
            *(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.5)),
            nn.Linear(width, 2),
        )
        # No batch norm: its statistics would leak the modality.
        projector = (
            [nn.Linear(size, size), nn.ReLU(), nn.Linear(size, config.projection_size)]
            if config.projection_size
            else []
        )
        self.contrastive_head = nn.Sequential(*projector)
        self.decoders = nn.ModuleDict({"he": _decoder(config), "sim": _decoder(config)})
        self.layout: nn.Module | None = None  # Training may add these two, which learn from stage 3.
        self.transfer_head: nn.Module | None = None
        self.post_init()

    def heads(self) -> list[nn.Module]:
        """In the order of the stages that add them."""
        return [self.dino_head, self.domain_head, self.contrastive_head, self.decoders]

    def forward(
        self,
        pixel_values: Tensor,
        local_values: Tensor | None = None,
        *,
        stage: int = 4,
        reversal: float = 1.0,
        frozen: int = 0,
    ) -> SimplerPreTrainingOutput:
        """Run the (2, 2B, 3, S, S) global and (L, 2B, 3, s, s) local views from the processor's `augment`.

        All crops of one size share one pass through the encoder, whose first `frozen` blocks are never dropped.
        """
        stems = stem(self.dinov2, pixel_values.flatten(0, 1), frozen)
        tokens, looks = crown(self.dinov2, stems, frozen, layout=self.layout)
        tokens = tokens.unflatten(0, pixel_values.shape[:2])
        embeddings = everything = tokens[:, :, 0]
        if local_values is not None and len(local_values):
            local = stem(self.dinov2, local_values.flatten(0, 1), frozen)
            local = crown(self.dinov2, local, frozen, class_only=True, layout=self.layout).tokens[:, 0]
            everything = torch.cat([embeddings, local.unflatten(0, local_values.shape[:2])])
        return SimplerPreTrainingOutput(
            dino_logits=self.dino_head(everything),
            domain_logits=self.domain_head(reverse_gradient(embeddings, reversal)) if stage >= 2 else None,
            projections=self.contrastive_head(embeddings) if stage >= 3 else None,
            reconstructions=self._cross_decode(tokens[0, :, 1:], pixel_values.shape[-1]) if stage >= 4 else None,
            tokens=tokens,
            stems=stems,
            looks=looks,
            guesses=self.transfer_head(tokens.chunk(2, 1)[1]) if self.transfer_head and stage >= 3 else None,
        )

    def _cross_decode(self, patches: Tensor, size: int) -> Tensor:
        he, sim = patches.unflatten(1, (size // self.config.patch_size, -1)).permute(0, 3, 1, 2).chunk(2)
        images = torch.cat([self.decoders["he"](sim), self.decoders["sim"](he)])
        return images if images.shape[-1] == size else F.interpolate(images, size, mode="bilinear")
