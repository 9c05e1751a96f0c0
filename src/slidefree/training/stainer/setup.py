"""From a dataset and a recipe to the networks and their crops."""

from collections.abc import Sequence
from pathlib import Path

from slidefree.data.stain_tiles import StainTiles
from slidefree.errors import InputError
from slidefree.inference.loading import STAINER, load_model, load_stainer_processor, model_sha256
from slidefree.models import BitStainerImageProcessor
from slidefree.models.stainer.image_processing_bit_stainer import NOTEBOOK_RECIPE
from slidefree.progress import note
from slidefree.training.stainer.crops import Crops, Domain, has_dark_background, he_domain, phase_domain
from slidefree.training.stainer.denoising import NoisePrediction
from slidefree.training.stainer.networks import Networks
from slidefree.training.stainer.recipes import StainerRecipe
from slidefree.training.stainer.stage import StainerStage
from slidefree.training.stainer.translation import Translation

SIDE_MULTIPLE, LEAST_SIDE = 16, 32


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
    def __init__(self, data: Path, recipe: StainerRecipe) -> None:
        self.recipe, self.tiles = recipe, StainTiles(data, "train", recipe.subset)
        if not (self.tiles.phase and self.tiles.he):
            raise InputError(f"{data}: its train split needs phase volumes and H&E. Build it with --volumes and --he.")
        start = None if recipe.init is None else load_model(recipe.init, STAINER)
        inherited = None if start is None else load_stainer_processor(start)
        self.start_sha256 = None if start is None else model_sha256(start, inherited)
        self.mpp = (start and start.config.mpp) or max(self.tiles.phase[0].image.require_mpp(), recipe.finest_mpp)
        self.processor = self._processor(inherited)
        phase, he = self._domains(self.tiles)
        size = _fitting(recipe.tile_size, (phase, he))
        self.crops = Crops(phase, he, self.processor, size, recipe.all_flips, recipe.seed)
        self.networks = Networks(recipe, start, self.processor, tile_size=size, mpp=self.mpp)
        note(f"Crops of {size} pixels at {self.mpp:g} µm. The input's background: {self.processor.background}.")

    def _processor(self, inherited: BitStainerImageProcessor | None) -> BitStainerImageProcessor:
        if self.tiles.preprocessed:  # New volumes must then go the way that these tiles went.
            shrinking = self.tiles.phase[0].image.require_mpp() / self.mpp
            return BitStainerImageProcessor(
                **NOTEBOOK_RECIPE | {"background_sigma": NOTEBOOK_RECIPE["background_sigma"] * shrinking}
            )
        if (background := self.recipe.background) == "auto":
            background = "none" if has_dark_background(self.tiles, self.recipe.channels) else "subtract"
        return inherited or BitStainerImageProcessor(background)

    def _domains(self, tiles: StainTiles) -> tuple[Domain, Domain]:
        return phase_domain(tiles, self.processor, self.mpp, self.recipe.channels), he_domain(tiles, self.mpp)

    def translation(self) -> StainerStage:
        return (NoisePrediction if self.recipe.network == "cyclediffusion" else Translation)(self.networks, self.crops)

    def held_out(self, splits: Sequence[str]) -> tuple[Domain, Domain, int]:
        """Each domain from the first of these splits that has it, or else from training, and a crop size that fits."""
        found = [self._domains(StainTiles(self.tiles.folder, split, self.recipe.subset)) for split in splits]
        domains = []
        for side, (name, training) in enumerate({"phase": self.crops.phase, "H&E": self.crops.he}.items()):
            domains.append(next((each[side] for each in found if each[side].tiles), training))
            if domains[-1] is training:
                note(f"{self.tiles.folder}: has no {name} tiles in {' or '.join(splits)}, so training's are scored.")
        return domains[0], domains[1], _fitting(self.crops.size, domains)
