"""A stage-4 step of SIMPLER beside a plain loop: Pillow on each image, and one pass per crop. Uses a GPU if any."""

import copy
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from torchvision import transforms

from benchmarks.common import parser, report
from slidefree.data.paired_tiles import PairedTiles
from slidefree.inference.loading import default_device
from slidefree.inference.precision import autocast, resolve_precision
from slidefree.models.simpler.pretraining_simpler import reverse_gradient
from slidefree.provenance import make_record
from slidefree.training.loop import start_run
from slidefree.training.recipe import load_recipe
from slidefree.training.simpler.losses import nt_xent_loss
from slidefree.training.simpler.networks import Networks
from slidefree.training.simpler.objective import SimplerStage
from slidefree.training.simpler.recipes import RECIPES, SimplerRecipe


class GeneratedRows(list):
    """Stands in for a dataset, whose libraries a minimal environment lacks."""

    def __init__(self) -> None:
        rng, self.record = np.random.default_rng(0), {"settings": {"tile_size": 256, "tile_mpp": 0.5}}
        for number in range(64):
            sides = {"he": rng.integers(256, size=(256, 256, 3), dtype=np.uint8)}
            sides["sim"] = rng.integers(4096, size=(256, 256, 2), dtype=np.uint16)
            row = {"slide": str(number // 16), "x": 256 * (number % 4), "y": 256 * (number // 4), "extent": 256}
            row |= {"he_window": [[0] * 3, [255] * 3], "sim_window": [[0] * 2, [4095] * 2]}
            self.append(row | sides | {f"{side}_shape": pixels.shape for side, pixels in sides.items()})

    def column(self, name: str) -> list:
        return [row[name] for row in self]

    def __getitem__(self, index: int) -> dict:
        return dict(super().__getitem__(index))


def plain_step(networks: Networks, tiles: PairedTiles, recipe: SimplerRecipe) -> Callable[[], None]:
    """The same networks, crops and losses, as a first implementation would write them. It skips the style swap."""
    device, recipe = default_device(), networks.augmentation
    student, teacher = copy.deepcopy(networks.student).to(device).train(), copy.deepcopy(networks.teacher).to(device)
    optimizer, centre = torch.optim.AdamW(student.parameters(), 1e-5), torch.zeros(recipe.num_prototypes, device=device)
    colour = transforms.Compose(
        [
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            transforms.RandomGrayscale(0.2),
            transforms.RandomApply([transforms.GaussianBlur(9, (0.1, 2))], 0.5),
            transforms.ToTensor(),
            transforms.Normalize(networks.processor.image_mean, networks.processor.image_std),
        ]
    )

    def view(pairs: list[list[PIL.Image.Image]], size: int, area: tuple[float, float]) -> list[torch.Tensor]:
        crops = []
        for pair in pairs:
            top, left, height, width = transforms.RandomResizedCrop.get_params(pair[0], area, (3 / 4, 4 / 3))
            box, turn = (left, top, left + width, top + height), PIL.Image.Transpose(np.random.randint(7))
            crops.append(
                [
                    colour(image.resize((size, size), PIL.Image.Resampling.BICUBIC, box).transpose(turn))
                    for image in pair
                ]
            )
        return [torch.stack(side).to(device) for side in zip(*crops, strict=True)]

    def step() -> None:
        rows = [tiles.read(i) for i in np.random.permutation(len(tiles.rows))[: recipe.batch_size].tolist()]
        pairs = [
            [PIL.Image.fromarray(row["he"]), PIL.Image.fromarray(np.uint8(row["sim"][..., [0, 1, 0]] >> 4))]
            for row in rows
        ]
        shapes = [(recipe.image_size, recipe.global_area)] * 2 + [
            (recipe.local_size, recipe.local_area)
        ] * recipe.local_crops
        views, loss, globals_ = [view(pairs, *shape) for shape in shapes], 0, []
        with autocast(resolve_precision(recipe.precision, device), device):
            for side, name in enumerate(("he", "sim")):
                with torch.no_grad():
                    taught = [teacher["dino_head"](teacher["dinov2"](crops[side]).pooler_output) for crops in views[:2]]
                tokens = [student.dinov2(crops[side]).last_hidden_state for crops in views]
                logits = [student.dino_head(each[:, 0]) for each in tokens]
                terms = [
                    F.cross_entropy(s / 0.1, F.softmax((t - centre) / 0.04, -1))
                    for i, t in enumerate(taught)
                    for j, s in enumerate(logits)
                    if i != j
                ]
                labels = torch.full((len(rows),), side, device=device)
                loss += (
                    sum(terms) / len(terms)
                    + sum(
                        F.cross_entropy(student.domain_head(reverse_gradient(each[:, 0], 1)), labels)
                        for each in tokens[:2]
                    )
                    / 20
                )
                grid = tokens[0][:, 1:].mT.unflatten(2, (recipe.image_size // student.config.patch_size, -1))
                drawn = F.interpolate(
                    student.decoders["sim" if name == "he" else "he"](grid), recipe.image_size, mode="bilinear"
                )
                loss += F.mse_loss(drawn, views[0][1 - side])
                globals_.append([student.contrastive_head(each[:, 0]) for each in tokens[:2]])
                centre.lerp_(torch.cat(taught).float().mean(0), 0.05)
            loss += sum(map(nt_xent_loss, *globals_)) / 2
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 3)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for name, parameter in teacher.named_parameters():
                parameter.lerp_(student.get_parameter(name), 0.01)
        loss.item()

    return step


def our_seconds(networks: Networks, tiles: PairedTiles, recipe: SimplerRecipe, work: Path, stage: int) -> list[float]:
    """Of each step, through the real loop."""
    objective, starts, ends = SimplerStage(networks, tiles, recipe, stage), [], []
    before, after = objective.before_step, objective.after_step
    objective.before_step = lambda step: (starts.append(time.perf_counter()), before(step))[1]
    objective.after_step = lambda step, figures: (after(step, figures), ends.append(time.perf_counter()))[0]
    with start_run(work / "run", recipe) as run:
        run.train(objective, make_record("benchmark"), lambda step: {})
    run.checkpoint(objective.name).unlink()
    return list(np.subtract(ends, starts))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--recipe", default="quick")
    arguments.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="changes to the recipe")
    arguments.add_argument("--steps", type=int, default=4, help="timed, after one that is not")
    arguments.add_argument("--each-stage", action="store_true", help="take one step of each stage, with no baseline")
    options = arguments.parse_args()
    recipe = load_recipe(options.recipe, RECIPES, dict(change.split("=") for change in options.set))
    recipe = replace(recipe, steps=(1 if options.each_stage else options.steps + 1,) * 4)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        tiles = PairedTiles(GeneratedRows(), "train")
        networks = Networks(recipe, tiles)
        if options.each_stage:
            for stage in (1, 2, 3, 4):
                print(f"stage {stage}: {our_seconds(networks, tiles, recipe, work, stage)[0]:.1f} s", flush=True)
            return
        step, seconds = plain_step(networks, tiles, recipe), []
        for _ in range(options.steps + 1):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        reference = float(np.median(seconds[1:]))
        report(f"plain loop, {recipe.batch_size} pairs", reference, reference)
        report("slidefree", float(np.median(our_seconds(networks, tiles, recipe, work, 4)[1:])), reference)


if __name__ == "__main__":
    main()
