"""From a dataset and a recipe to the networks, their crops and their objectives.

What the data allows decides the method:

| The data has | `pretrain` | `translate` |
|---|---|---|
| only unpaired images | masked autoencoding | cycles |
| fluorescence too | pairs | cycles and pairs |
| stacks whose contrast flips through focus, or a teacher | | pairs |
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import PreTrainedModel

from slidefree.data.stain_tiles import StainTiles
from slidefree.errors import InputError
from slidefree.inference.familiarity import usual_ranges
from slidefree.inference.loading import STAINER, load_model, load_stainer_processor, tensor_digests, weights_sha256
from slidefree.inference.stain_context import focus_skew
from slidefree.inference.stainer import Stainer
from slidefree.models import BitStainerImageProcessor
from slidefree.models.stainer.image_processing_bit_stainer import CLEAR_SKEW, NOTEBOOK_RECIPE
from slidefree.progress import note
from slidefree.sampling import spread
from slidefree.training.stainer.crops import Crops
from slidefree.training.stainer.denoising import NoisePrediction, Pretraining
from slidefree.training.stainer.domains import Domain, has_dark_background, he_domain, phase_domain, phase_views
from slidefree.training.stainer.guidance import guided_pairs
from slidefree.training.stainer.imitation import Imitation
from slidefree.training.stainer.networks import Networks, network_of
from slidefree.training.stainer.pairs import Phantoms, he_colours, teacher_pairs
from slidefree.training.stainer.recipes import StainerRecipe
from slidefree.training.stainer.stage import StainerStage
from slidefree.training.stainer.translation import Translation

SIDE_MULTIPLE, LEAST_SIDE, MEASURED_VIEWS = 16, 32, 24


def _fitting(size: int, domains: Sequence[Domain]) -> int:
    views = [view for domain in domains for view in domain.views]
    smallest = min(views, key=lambda view: min(view.height, view.width))
    if (side := min(size, smallest.height, smallest.width)) < LEAST_SIDE:
        raise InputError(
            f"{smallest.source}: is {side} pixels wide at the model's pixel size, and training needs {LEAST_SIDE}. "
            "Build the dataset without it or with a larger --tile-size, or lower --finest-mpp."
        )
    return side // SIDE_MULTIPLE * SIDE_MULTIPLE


class Setup:
    """Its `recipe` is the one given, with what that leaves to the data filled in."""

    def __init__(self, data: Path, recipe: StainerRecipe) -> None:
        self.recipe, self.tiles = recipe, StainTiles(data, "train", recipe.subset)
        if not (self.tiles.phase and (self.tiles.he or recipe.distill)):
            raise InputError(f"{data}: its train split needs phase volumes and H&E. Build it with --volumes and --he.")
        start = None if recipe.init is None else load_model(recipe.init, STAINER)
        inherited = None if start is None else load_stainer_processor(start)
        self.start_sha256 = None if start is None else weights_sha256(tensor_digests(start))
        self.mpp = (start and start.config.mpp) or max(self.tiles.phase[0].image.require_mpp(), recipe.finest_mpp)
        self.processor = self._processor(inherited)
        self.only_pairs = recipe.distill
        if recipe.distill:
            phase, he, pairs = self._taught(start)
        else:
            self._look_in_depth(start)
            pairs = self._phantom_pairs()
            self.only_pairs = bool(pairs)
            phase, he = self._domains(self.tiles)
            pairs += self._guided_pairs(phase, he)
        self.processor.usual = usual_ranges(phase.views[i] for i in spread(len(phase.views), MEASURED_VIEWS))
        size = _fitting(recipe.tile_size, (phase, he, *pairs))
        self.recipe = recipe = self._filled_in(start, len(pairs))
        glass = np.percentile(he.sample(size, 64), 99.5, (0, 1, 2)).clip(0.9) if recipe.blank_share else np.ones(3)
        self.crops = Crops(phase, he, self.processor, size, recipe, pairs, glass)
        learner = None if recipe.distill else start
        self.networks = Networks(
            recipe, learner, self.processor, cycles=not self.only_pairs, tile_size=size, mpp=self.mpp
        )
        note(f"Crops of {size} pixels at {self.mpp:g} µm. The input's background: {self.processor.background}.")

    def _processor(self, inherited: BitStainerImageProcessor | None) -> BitStainerImageProcessor:
        if self.tiles.preprocessed:  # New volumes must then go the way that these tiles went.
            shrinking = self.tiles.phase[0].image.require_mpp() / self.mpp
            return BitStainerImageProcessor(
                **NOTEBOOK_RECIPE | {"background_sigma": NOTEBOOK_RECIPE["background_sigma"] * shrinking},
                context_offsets=inherited.context_offsets if inherited else (),
            )
        if (background := self.recipe.background) == "auto":
            background = "none" if has_dark_background(self.tiles, self.recipe.channels) else "subtract"
        return inherited or BitStainerImageProcessor(background)

    def _look_in_depth(self, start: PreTrainedModel | None) -> None:
        """Give the processor its neighbours. A compact stainer that has none cannot gain them."""
        stacks, distances = [s.image for s in self.tiles.phase if s.image.depth > 1], sorted(self.recipe.context)
        can_gain = network_of(start) == "uvcgan2" if start else self.recipe.network in ("auto", "compact", "uvcgan2")
        if self.processor.context_offsets or self.tiles.preprocessed or not (stacks and distances and can_gain):
            return
        if unknown := [image.source for image in stacks if image.z_step is None]:
            note(f"{unknown[0]}: records no --z-step, so this stainer learns from single slices, as the paper's does.")
            return
        self.processor.context_offsets = [*(-distance for distance in distances[::-1]), *distances]

    def _domains(self, tiles: StainTiles) -> tuple[Domain, Domain]:
        return phase_domain(tiles, self.processor, self.mpp, self.recipe.channels), he_domain(tiles, self.mpp)

    def _taught(self, teacher: PreTrainedModel | None) -> tuple[Domain, Domain, list[Domain]]:
        """The teacher's stain stands in for real H&E."""
        assert teacher is not None
        phase, stainer = self._domains(self.tiles)[0], Stainer(teacher, processor=self.processor)
        side = _fitting(max(teacher.config.tile_size, 256), [phase])
        pixels = sum(view.depth * view.height * view.width for view in phase.views)
        count = math.ceil(min(self.recipe.teacher_megapixels * 1e6, 2 * pixels) / side**2)
        pairs, stains = teacher_pairs(stainer, phase, side, count, (self.tiles.rows.key, self.recipe.channels))
        return phase, stains, [pairs]

    def _phantom_pairs(self) -> list[Domain]:
        """Where they apply, the processor also learns which way the stacks run."""
        recipe, processor = self.recipe, self.processor
        if not (recipe.phantoms and processor.context_offsets):
            return []
        deep = [view for view in phase_views(self.tiles, processor, self.mpp, recipe.channels) if view.depth > 1]
        skews = [focus_skew(deep[i], processor) for i in spread(len(deep), MEASURED_VIEWS)]
        if not deep or np.median(np.abs(skews)) < CLEAR_SKEW:
            return []
        phantoms = Phantoms(deep, he_domain(self.tiles, self.mpp), self.mpp, recipe.diameter, recipe.seed)
        if (optics := phantoms.optics()) is None:
            return []
        note(
            f"Contrast flips through focus, as with light of {optics.wavelength:.2f} µm from an aperture of "
            f"{optics.illumination:.2f} (fit {optics.fit:.0%}). Learning from phantoms of the H&E."
        )
        processor.focus_sign = processor.focus_sign or (1 if np.median(skews) >= 0 else -1)
        key = self.tiles.rows.key, processor.to_dict(), self.mpp, optics
        return [phantoms.pairs(recipe.phantoms, optics, processor, key)]

    def _guided_pairs(self, phase: Domain, he: Domain) -> list[Domain]:
        count = sum(stack.fluorescence is not None for stack in phase.stacks)
        if not (self.recipe.guidance_share and count):
            return []
        note(f"Fluorescence guides {count} of the {len(phase.stacks)} volumes.")
        colours, key = he_colours(he, self.mpp, self.recipe.diameter), (self.tiles.rows.key, self.mpp)
        return [guided_pairs(phase, colours, key, alone=not self.only_pairs)]

    def _filled_in(self, start: PreTrainedModel | None, sources: int) -> StainerRecipe:
        recipe, has_pairs = self.recipe, sources > 0
        rim_weight = recipe.rim_weight / sources if self.only_pairs and not recipe.distill else 0.0
        if (network := recipe.network) == "auto":
            network = network_of(start) if start else "compact" if has_pairs else "uvcgan2"
        first, second = recipe.steps
        if self.only_pairs:
            first, second = 0, (first + second) * recipe.pair_step_factor
        elif start or not (has_pairs or network == "uvcgan2"):
            first = 0
        elif has_pairs and first:
            first = min(round(recipe.pair_stage_share * (first + second)), first + second - bool(second))
            second = sum(recipe.steps) - first
        return replace(recipe, network=network, steps=(first, second), rim_weight=rim_weight)

    def objective(self, stage: str) -> StainerStage:
        if self.only_pairs or (stage == "pretrain" and self.crops.pairs):
            return Imitation(self.networks, self.crops, stage)
        if stage == "pretrain":
            return Pretraining(self.networks, self.crops)
        if self.recipe.network == "cyclediffusion":
            return NoisePrediction(self.networks, self.crops)
        return Translation(self.networks, self.crops)

    def held_out(self, splits: Sequence[str]) -> tuple[Domain, Domain, int]:
        """Each domain from the first of these splits that has it, or else from training, and a crop size that fits."""
        found = [self._domains(StainTiles(self.tiles.folder, split, self.recipe.subset)) for split in splits]
        domains = []
        for side, (name, training) in enumerate({"phase": self.crops.phase, "H&E": self.crops.he}.items()):
            domains.append(next((each[side] for each in found if each[side].tiles), training))
            if domains[-1] is training:
                note(f"{self.tiles.folder}: has no {name} tiles in {' or '.join(splits)}, so training's are scored.")
        return domains[0], domains[1], _fitting(self.crops.size, domains)
