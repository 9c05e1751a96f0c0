"""The generators and discriminators: where they start, and the model folder that they end as."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from slidefree.errors import InputError, reading, require
from slidefree.inference.loading import COMPANION, default_device, quiet_transformers
from slidefree.models import BitStainerImageProcessor
from slidefree.models.stainer import (
    STAINERS,
    BitStainerConfig,
    CompactStainerConfig,
    CycleDiffusionConfig,
    CycleGanConfig,
    StableConfig,
)
from slidefree.progress import note
from slidefree.training.stainer.discriminators import Discriminator, Memories
from slidefree.training.stainer.recipes import StainerRecipe


class Group(nn.ModuleDict):
    """Networks that one optimiser trains. Work on them goes through `forward`, where distribution hooks in."""

    def forward(self, work: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return work()


def network_of(model: PreTrainedModel) -> str:
    """Its name in a recipe."""
    return "uvcgan2" if isinstance(model.config, BitStainerConfig) else model.config.model_type.removesuffix("_stainer")


def _config(recipe: StainerRecipe) -> Any:
    scale = recipe.scale
    if recipe.network == "compact":
        return CompactStainerConfig(widths=[3 * scale, 6 * scale])
    if recipe.network == "cyclegan":
        return CycleGanConfig(widths=[scale << level for level in range(3)])
    if recipe.network == "stable":
        return StableConfig(widths=[scale << level for level in range(5)])
    if recipe.network == "cyclediffusion":
        require("diffusers", package="diffusers", purpose="CycleDiffusion")
        widths = [2 * scale * factor for factor in (1, 1, 2, 2, 4)]
        return CycleDiffusionConfig(widths=widths, sampling_steps=recipe.sampling_steps)
    widths = [recipe.width << level for level in range(4)]
    return BitStainerConfig(widths=widths, num_hidden_layers=recipe.layers)


class Networks(nn.Module):
    """All that a run keeps. `ab` stains and `ba` goes back; A is the phase domain and B is H&E."""

    best_score: Tensor
    styles_seen: Tensor  # Batches in the prototype.

    def __init__(
        self,
        recipe: StainerRecipe,
        start: PreTrainedModel | None,
        processor: BitStainerImageProcessor,
        *,
        cycles: bool,
        tile_size: int,
        mpp: float,
    ) -> None:
        super().__init__()
        torch.manual_seed(recipe.seed)
        config, self.processor, self.recipe = _config(recipe), processor, recipe
        if start is not None and type(start.config) is not type(config):
            raise InputError(
                f"{recipe.init}: is a {start.config.model_type}, not a {config.model_type}. Check --recipe."
            )
        config = config if start is None else copy.deepcopy(start.config)
        config.mpp = mpp
        if recipe.network != "compact":
            config.tile_size = tile_size
        if recipe.network in ("uvcgan2", "compact"):
            config.context_slices = len(processor.context_offsets)
        if recipe.network == "uvcgan2":
            config.update({"volume_style": recipe.volume_style, "tile_overlap": recipe.tile_overlap})
        ab = STAINERS[type(config)](config)
        if start is not None:  # What it lacks, the layer for neighbouring slices, starts at zero.
            ab.load_state_dict(start.state_dict(), strict=False)
        self.generators, self.discriminators, self.memories = Group({"ab": ab}), Group(), nn.ModuleDict()
        if cycles and recipe.network != "cyclediffusion":
            self.generators["ba"] = type(ab)(ab.config) if start is None else copy.deepcopy(ab)
            kind = "uvcgan2" if recipe.network == "compact" else recipe.network
            for domain in "ab":
                self.discriminators[domain] = critic = Discriminator(kind, recipe.scale)
                self.memories[domain] = Memories(kind, critic.width, tile_size)
        if start is None and recipe.unit_gain and recipe.network == "uvcgan2":
            for name, weight in self.generators.named_parameters():
                if weight.ndim == 4 and ".decoder." not in name:  # The decoder normalises its own.
                    nn.init.kaiming_normal_(weight, nonlinearity="relu" if weight.shape[-1] == 3 else "linear")
        self.register_buffer("best_score", torch.tensor(-torch.inf))
        self.register_buffer("styles_seen", torch.zeros(()))
        if start is not None:
            self._load_companion(start.name_or_path)
            self.styles_seen += 100 * bool(getattr(ab, "fusion_weight", 0))
        self.average, self.best = (copy.deepcopy(ab).requires_grad_(False).eval() for _ in range(2))
        self.generators.train()
        self.layout = torch.channels_last if default_device().type == "cuda" else torch.contiguous_format
        self.to(memory_format=self.layout)

    def _companions(self) -> dict[str, nn.Module]:
        reverse = {"reverse": self.generators["ba"]} if "ba" in self.generators else {}
        return reverse | {f"discriminator_{domain}": critic for domain, critic in self.discriminators.items()}

    def _load_companion(self, source: str) -> None:
        file = transformers.utils.cached_file(source, COMPANION, _raise_exceptions_for_missing_entries=False)
        if file is None:
            return
        with reading(file):
            stored = load_file(file)
        for name, module in self._companions().items():
            own = {key.removeprefix(f"{name}."): value for key, value in stored.items() if key.startswith(f"{name}.")}
            shapes = {key: value.shape for key, value in module.state_dict().items()}
            if own and all(shapes.get(key) == value.shape for key, value in own.items()):
                module.load_state_dict(own, strict=False)
            else:
                note(f"{source}: its {name} has another size in this recipe, and starts afresh.")

    def share_pretraining(self) -> None:
        """Both directions, and the average, start from the one pretrained generator."""
        for module in (*list(self.generators.values())[1:], self.average, self.best):
            module.load_state_dict(self.generators["ab"].state_dict())

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        """Early on it forgets faster, so that a short run does not end as its own start."""
        momentum, live = min(self.recipe.average_momentum, (step + 1) / (step + 10)), self.generators["ab"]
        torch._foreach_lerp_(list(self.average.parameters()), list(live.parameters()), 1 - momentum)
        for own, theirs in zip(self.average.buffers(), live.buffers(), strict=True):
            own.copy_(theirs)

    def current(self) -> Any:
        """The stainer as it would be saved now."""
        return self.average if self.recipe.use_average else copy.deepcopy(self.generators["ab"]).eval()

    def offer(self, stainer: nn.Module, score: float) -> bool:
        """Keep it if it is at least as good as the best so far."""
        if better := not score < self.best_score:
            self.best_score.fill_(score)
            self.best.load_state_dict(stainer.state_dict())
        return better

    def save(self, folder: Path) -> None:
        """The best stainer as a model folder, which `--init` can train further."""
        with quiet_transformers():
            copy.deepcopy(self.best).to(memory_format=torch.contiguous_format).save_pretrained(folder)
            self.processor.save_pretrained(folder)
        tensors = nn.ModuleDict(self._companions()).state_dict()
        save_file({name: value.contiguous() for name, value in tensors.items()}, folder / COMPANION)
