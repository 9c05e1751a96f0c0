"""The lean passes, and what we add to the paper's contrast."""

import types
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.special import logsumexp

import slidefree
from slidefree.data.paired_tiles import PairedTiles
from slidefree.models.simpler.passes_simpler import _residual, crown, stem
from slidefree.training.simpler.alignment import alignment_terms, keep_loss
from slidefree.training.simpler.batches import PairBatches
from slidefree.training.simpler.losses import nt_xent_loss
from slidefree.training.simpler.recipes import RECIPES
from tests.support import tiny_encoder


@pytest.mark.parametrize("frozen", [0, 1])
def test_the_lean_pass_gives_the_stock_tokens(frozen):
    backbone, x = tiny_encoder(drop_path_rate=0.3).dinov2, torch.rand(3, 3, 32, 32)
    stock = backbone(x).last_hidden_state

    torch.testing.assert_close(crown(backbone, stem(backbone, x, frozen), frozen).tokens, stock)
    torch.testing.assert_close(crown(backbone, stem(backbone, x, frozen), frozen, class_only=True).tokens, stock[:, :1])


def test_stochastic_depth_computes_only_the_kept_samples_and_is_unbiased():
    torch.manual_seed(0)
    x, sizes = torch.arange(1.0, 11)[:, None], set()

    results = torch.stack([_residual(x, lambda own: sizes.add(len(own)) or 2 * own, 0.3) for _ in range(2000)])

    assert sizes == {7} and results.mean(0) == pytest.approx(3 * x, rel=0.04)


def test_a_group_comes_from_one_slide_and_an_epoch_repeats_no_tile(tiles):
    paired = PairedTiles.open(tiles, "train")
    paired.slides = np.arange(len(paired.rows)) % 3

    order = PairBatches(paired, None, replace(RECIPES["quick"], slide_group=4), 3)._order(np.random.default_rng(0))

    assert len(set(order)) == len(order) > len(paired.paired) - 4
    assert (np.ptp(paired.slides[order].reshape(-1, 4), axis=1) > 0).sum() <= 2  # Where a slide runs out.


def test_groups_are_contrasted_apart_on_the_aligned_features():
    tokens = torch.randn(2, 12, 2, 5, generator=torch.Generator().manual_seed(0))
    recipe = replace(RECIPES["quick"], batch_size=6, slide_group=3, patch_weight=0, contrastive_temperature=0.5)
    z = tokens[:, :, 0, :3].numpy()
    z = ((z - z.mean((0, 1))) / z.std((0, 1))).reshape(2, 2, 2, 3, 3)  # Views, modalities, groups, pairs, features.
    losses = []
    for view, group in np.ndindex(2, 2):
        own = z[view, :, group].reshape(6, 3)
        cosines = own @ own.T / np.outer(*[np.linalg.norm(own, axis=1)] * 2) / 0.5
        losses += [logsumexp(np.delete(cosines[i], i)) - cosines[i, (i + 3) % 6] for i in range(6)]

    terms = alignment_terms(types.SimpleNamespace(tokens=tokens, projections=tokens[:, :, 0]), recipe, 3)

    assert {k: v.item() for k, v in terms.items()} == pytest.approx(
        {"contrastive": np.mean(losses), "slide": np.mean(z.mean(3) ** 2)}, 1e-4
    )


def test_the_layout_is_contrasted_apart_and_with_all_tiles_of_both_views():
    tokens = torch.randn(2, 12, 2, 5, generator=torch.Generator().manual_seed(0))
    recipe = replace(RECIPES["quick"], batch_size=6, slide_group=3, patch_weight=0)
    z = tokens[:, :, 0, :2]
    he, sim = (side.flatten(0, 1) for side in ((z - z.mean((0, 1))) / z.std((0, 1), correction=0)).chunk(2, 1))

    both, rest = (
        alignment_terms(types.SimpleNamespace(tokens=own, projections=own[:, :, 0]), recipe, *sizes)
        for own, sizes in ((tokens, (4, 2)), (tokens[..., 2:], (2, 0)))
    )

    torch.testing.assert_close(both["layout"], nt_xent_loss(he, sim, temperature=recipe.contrastive_temperature))
    torch.testing.assert_close(both["contrastive"], rest["contrastive"])


def test_drift_is_a_share_of_the_kept_features_variance():
    originals = torch.randn(2, 50, 4, 6, generator=torch.Generator().manual_seed(0))
    means = torch.cat([part.mean((0, 1, 2)).expand_as(part) for part in originals.split([1, 3], 2)], 2)
    he = originals + torch.tensor([9.0, 9, 0, 0, 0, 0])  # The aligned features are free.

    losses = keep_loss(he, originals, 2).item(), keep_loss(means, originals, 2).item()

    assert losses == pytest.approx((0, 2), abs=1e-5)


def test_frozen_blocks_stay_as_they_start(tmp_path, tiles, tiny, encoder):
    slidefree.train_simpler(
        data=tiles, out=tmp_path, **tiny | {"steps": "0,0,2,0", "frozen_share": 0.5, "kept_share": 0.5}
    )

    before, after = (load_file(folder / "model.safetensors") for folder in (encoder, tmp_path))
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if "embeddings" in name or "layer.0" in name}
