"""The student and its teacher: where they start, and the model folder that they end as."""

import copy
import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from slidefree.data.paired_tiles import PairedTiles
from slidefree.errors import InputError, reading
from slidefree.inference.loading import (
    COMPANION,
    ENCODER,
    load_encoder_processor,
    load_model,
    quiet_transformers,
    tensor_digests,
    weights_sha256,
)
from slidefree.intensity import channel_matrix
from slidefree.models import SimplerConfig, SimplerForPreTraining, SimplerImageProcessor, SimplerModel
from slidefree.models.simpler.layout_simpler import Layout, layout_fields
from slidefree.progress import note
from slidefree.training.lora import add_lora, merged
from slidefree.training.simpler.recipes import SimplerRecipe
from slidefree.training.simpler.transfer import Transfer

KEPT_GAIN = 0.25  # So that a cosine is mostly about what both modalities show.
BESIDE_LAYOUT_GAIN = 0.4  # Of all other features, which confuse tiles of like tissue.
FOLLOWED = "dinov2", "dino_head", "layout"  # By the teacher.
BY_DEPTH = "out_features", "out_indices", "stage_names"  # Fields that follow from the number of blocks.


def _processor(start: SimplerImageProcessor, recipe: SimplerRecipe, channels: int) -> SimplerImageProcessor:
    weights, inherited = recipe.channel_map, start.channel_map
    if len(weights) not in (0, 3 * channels) or (
        not weights and channels > 3 and len((inherited or [[]])[0]) != channels
    ):
        raise InputError(f"The tiles have {channels} channels. Give --channel-map three rows of {channels} weights.")
    stored = [weights[i : i + channels] for i in range(0, len(weights), channels)] or inherited
    matrix = channel_matrix(channels, stored if stored and len(stored[0]) == channels else None)
    return SimplerImageProcessor(
        recipe.image_size, start.image_mean, start.image_std, matrix.tolist(), gamma=recipe.gamma
    )


class Networks(nn.Module):
    """All that one stage hands to the next."""

    centre: Tensor  # Of the teacher's logits.
    moments: Tensor  # The running mean of its embeddings, and of their squares.

    def __init__(self, recipe: SimplerRecipe, tiles: PairedTiles) -> None:
        super().__init__()
        torch.manual_seed(recipe.seed)
        start = None if recipe.init is None else load_model(recipe.init, ENCODER).cpu()
        if start is not None and start.config.model_type != "dinov2":
            raise InputError(
                f"{recipe.init}: is a {start.config.model_type} model. Give --init a DINOv2-type one; "
                "`slidefree convert` makes one from a timm ViT."
            )
        inherited = SimplerImageProcessor() if start is None else load_encoder_processor(start)
        self.start_sha256 = None if start is None else weights_sha256(tensor_digests(start))

        fields = (
            {}
            if start is None
            else {k: v for k, v in start.config.to_dict().items() if k not in ("auto_map", "_name_or_path")}
        )
        fields |= {
            name: getattr(recipe, name) for name in ("head_size", "num_prototypes", "projection_size", "decoder_width")
        }
        fields |= {"tile_size": tiles.tile_size, "tile_mpp": tiles.tile_mpp, "drop_path_rate": recipe.drop_path}
        self.student = SimplerForPreTraining(SimplerConfig(**fields))
        # Rounded to whole patches, so that one recipe serves encoders with patches of 14 and of 16.
        patch = self.student.config.patch_size
        image_size, local_size = (
            max(1, round(side / patch)) * patch for side in (recipe.image_size, recipe.local_size)
        )
        self.augmentation = replace(recipe, image_size=image_size, local_size=local_size)
        self.processor = _processor(inherited, self.augmentation, tiles.channels)
        self.register_buffer("centre", torch.zeros(recipe.num_prototypes))
        self.register_buffer("moments", torch.arange(2.0)[:, None].repeat(1, self.student.config.hidden_size))
        if start is not None:
            self.student.dinov2.load_state_dict(start.base_model.state_dict())
        if recipe.lora_rank:
            add_lora(self.student.dinov2, recipe.lora_rank)
        self.frozen = int(recipe.frozen_share * self.student.config.num_hidden_layers)
        if self.frozen:
            for part in (self.student.dinov2.embeddings, *self.student.dinov2.encoder.layer[: self.frozen]):
                part.requires_grad_(False)
        self.aligned = self.student.config.hidden_size - round(recipe.kept_share * self.student.config.hidden_size)
        self.transfer = None  # No module, which keeps the start out of the checkpoints.
        if start is not None and recipe.kept_share:
            # The start need not enlarge a small tile further than the student does.
            finest = min(inherited.size["height"], max(image_size, math.ceil(tiles.tile_size / patch) * patch))
            reader = SimplerImageProcessor(finest, inherited.image_mean, inherited.image_std)
            self.transfer = Transfer(start.base_model, reader, tiles)
        self._add_heads(recipe)
        if start is not None:
            self._load_companion(start.name_or_path)
        if hasattr(self.student.dinov2.embeddings, "mask_token"):  # Nothing is masked, so it gets no gradient.
            self.student.dinov2.embeddings.mask_token.requires_grad_(False)
        parts = {name: part for name in FOLLOWED if (part := getattr(self.student, name)) is not None}
        self.teacher = nn.ModuleDict(copy.deepcopy(parts)).requires_grad_(False).eval()
        if recipe.gradient_checkpointing:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Older versions lack its successor.
                self.student.dinov2.gradient_checkpointing_enable({"use_reentrant": False})

    def _add_heads(self, recipe: SimplerRecipe) -> None:
        student, config = self.student, self.student.config
        if self.transfer:
            student.transfer_head = head = nn.Linear(config.hidden_size, config.hidden_size)
            nn.init.zeros_(head.weight)
        if config.layout_size >= self.aligned:
            raise InputError(f"{recipe.init}: its layout takes {config.layout_size} features. Lower --kept-share.")
        if not config.layout_size:  # Or else the start has those blocks, and they train as any other.
            config.layout_side, config.layout_size = layout_fields(config, recipe.layout_side, self.aligned)
            student.layout = Layout(config) if config.layout_size else None

    def _heads(self) -> dict[str, Tensor]:
        return {k: v for k, v in self.student.state_dict().items() if not k.startswith("dinov2.")} | {
            "centre": self.centre
        }

    def _load_companion(self, source: str) -> None:
        file = transformers.utils.cached_file(source, COMPANION, _raise_exceptions_for_missing_entries=False)
        if file is None:
            return
        with reading(file):
            stored, own = load_file(file), self._heads()
        misfits = {
            name.split(".")[0] for name, value in own.items() if name not in stored or stored[name].shape != value.shape
        }
        for name, value in own.items():
            if name.split(".")[0] not in misfits:
                value.copy_(stored[name])
        if misfits:
            note(f"{source}: these are new or have other sizes, and start afresh: {', '.join(sorted(misfits))}.")

    def encoder(self) -> SimplerModel:
        """The teacher as a plain encoder, on its device."""
        backbone = cast(transformers.Dinov2Model, merged(self.teacher["dinov2"]))
        if isinstance(layout := getattr(self.teacher, "layout", None), Layout):
            backbone.encoder.layer.extend(layout.as_blocks(backbone.encoder.layer[-1]))
        fields = {k: v for k, v in self.student.config.to_dict().items() if not k.endswith(BY_DEPTH)}
        with torch.device("meta"):
            model = SimplerModel(SimplerConfig(**fields | {"num_hidden_layers": len(backbone.encoder.layer)}))
        model.dinov2.load_state_dict(backbone.state_dict(), assign=True)
        model.requires_grad_(False)
        if not model.config.projection_size:  # The loss saw standardised embeddings, so the last norm takes that over.
            norm, (mean, square) = model.dinov2.layernorm, self.moments
            gain = (square - mean.square()).clamp(min=1e-8).rsqrt()
            gain[self.aligned :] *= KEPT_GAIN
            if model.config.layout_size:
                gain[model.config.layout_size :] *= BESIDE_LAYOUT_GAIN
            norm.weight.mul_(gain)
            norm.bias.sub_(mean).mul_(gain)
        return model.eval()

    def save(self, folder: Path) -> None:
        """A model folder that bare `AutoModel` loads, and that `--init` can train further."""
        with quiet_transformers():
            self.encoder().save_pretrained(folder)
            self.processor.save_pretrained(folder)
        heads = self._heads() | {f"dino_head.{k}": v for k, v in self.teacher["dino_head"].state_dict().items()}
        save_file({name: value.contiguous() for name, value in heads.items()}, folder / COMPANION)
