"""The terms that compare a tile with its partner, over the pairs of all processes."""

from typing import Any

import torch
from torch import Tensor

from slidefree.sampling import spread
from slidefree.training.distributed import gather_with_gradient, mean_over_processes
from slidefree.training.simpler.losses import drift_loss, nt_xent_loss, standardized
from slidefree.training.simpler.recipes import SimplerRecipe

MAX_PATCHES = 48  # Per crop. The cost of contrasting them grows with the square of their number.


def _grouped(tokens: Tensor, group: int) -> Tensor:
    """One process's (views, 2B, T, D) as everyone's (views x groups, modality, pairs x T, D)."""
    own = tokens.unflatten(1, (2, -1)).permute(2, 0, 1, 3, 4)
    # Back into the order of the whole batch, which was dealt out in turn.
    pairs = gather_with_gradient(own).unflatten(0, (-1, len(own))).transpose(0, 1).flatten(0, 1)
    return pairs.unflatten(0, (-1, group or len(pairs))).permute(2, 0, 3, 1, 4, 5).flatten(3, 4).flatten(0, 1)


def alignment_terms(output: Any, recipe: SimplerRecipe, aligned: int) -> dict[str, Tensor]:
    """Eq. 3 on the class tokens and perhaps the patch tokens, of which the first `aligned` features take part.

    Among tiles of many slides, a slide's look is the easiest clue to a partner, and it misleads on new slides.
    So with groups the negatives come from the same slide, and `slide` draws each group's mean to the common one.
    """
    group, classes = recipe.group_size, output.projections[:, :, None]
    parts = {
        "contrastive": _grouped(classes, group)
        if recipe.projection_size
        else standardized(_grouped(classes[..., :aligned], group))
    }
    if recipe.patch_weight:
        chosen = 1 + spread(output.tokens.shape[2] - 1, MAX_PATCHES)
        parts["patch"] = standardized(_grouped(output.tokens[:, :, chosen, :aligned], group))
    temperature = recipe.contrastive_temperature
    terms = {
        name: torch.stack([nt_xent_loss(he, sim, temperature=temperature) for he, sim in groups]).mean()
        for name, groups in parts.items()
    }
    if group:
        raw = [groups for name, groups in parts.items() if name == "patch" or not recipe.projection_size]
        terms |= {"slide": torch.stack([groups.mean(2).square().mean() for groups in raw]).sum()} if raw else {}
    return terms


def keeping_terms(tokens: Tensor, originals: Tensor, aligned: int) -> dict[str, Tensor]:
    """How far the features after the first `aligned` are from the starting encoder's on H&E.

    Args:
        tokens: The student's (views, 2B, 1 + T, D).
        originals: The start's (views, B, 1 + T, D), of the H&E tiles.
    """
    wanted = originals[..., aligned:]
    kinds = wanted[:, :, 0].flatten(0, -2), wanted[:, :, 1:].flatten(0, -2)
    means, squares = mean_over_processes(
        torch.stack([torch.stack([kind.pow(p).mean(0) for kind in kinds]) for p in (1, 2)])
    )
    variance = (squares - means.square()).mean(1).clamp(min=1e-6)
    he, sim = tokens[..., aligned:].chunk(2, 1)
    return {"keep": drift_loss(he, wanted, variance), "transfer": drift_loss(sim, wanted, variance)}
