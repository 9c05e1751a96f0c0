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


def alignment_terms(output: Any, recipe: SimplerRecipe, aligned: int, layout: int = 0) -> dict[str, Tensor]:
    """Eq. 3 on the class tokens and perhaps the patch tokens, of which the first `aligned` features take part.

    The first `layout` of those are contrasted apart: they find the partner so easily that the rest would learn nothing.

    Among tiles of many slides, a slide's look is the easiest clue to a partner, and it misleads on new slides.
    So with groups the negatives come from the same slide, and `slide` draws each group's mean to the common one.
    """
    group, classes = recipe.group_size, output.projections[:, :, None]
    parts = {
        "contrastive": _grouped(classes, group)
        if recipe.projection_size
        else standardized(_grouped(classes[..., layout:aligned], group))
    }
    if layout:
        parts["layout"] = standardized(_grouped(output.tokens[:, :, :1, :layout], group))
    if recipe.patch_weight:
        chosen = 1 + spread(output.tokens.shape[2] - 1, MAX_PATCHES)
        parts["patch"] = standardized(_grouped(output.tokens[:, :, chosen, :aligned], group))
    terms = {}
    for name, groups in parts.items():
        # For the layout all tiles are negatives, and so is the same tile turned another way in the other view.
        rivals = groups.transpose(0, 1).flatten(1, 2)[None] if name == "layout" else groups
        losses = [nt_xent_loss(he, sim, temperature=recipe.contrastive_temperature) for he, sim in rivals]
        terms[name] = torch.stack(losses).mean()
    if group:
        raw = [groups for name, groups in parts.items() if name != "contrastive" or not recipe.projection_size]
        terms |= {"slide": torch.stack([groups.mean(2).square().mean() for groups in raw]).sum()} if raw else {}
    return terms


def keep_loss(tokens: Tensor, originals: Tensor, aligned: int) -> Tensor:
    """How far (views, B, 1 + T, D) H&E tokens are from the start's, after the first `aligned` features."""
    wanted = originals[..., aligned:]
    kinds = wanted[:, :, 0].flatten(0, -2), wanted[:, :, 1:].flatten(0, -2)
    means, squares = mean_over_processes(
        torch.stack([torch.stack([kind.pow(p).mean(0) for kind in kinds]) for p in (1, 2)])
    )
    return drift_loss(tokens[..., aligned:], wanted, (squares - means.square()).mean(1).clamp(min=1e-6))
