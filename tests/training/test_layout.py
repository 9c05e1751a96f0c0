"""The layout head, and the stock blocks that it is saved as."""

import numpy as np
import pytest
import torch
from scipy.special import rel_entr
from transformers import AutoModel

import slidefree
from slidefree.models.simpler.layout_simpler import GAIN, Layout, region_targets
from slidefree.models.simpler.passes_simpler import crown, stem
from slidefree.training.simpler.losses import focus_loss
from slidefree.training.simpler.networks import Networks
from tests.support import he_scene, tiny_encoder


@pytest.mark.parametrize("fields", [{}, {"num_attention_heads": 4, "qkv_bias": False}, {"use_swiglu_ffn": True}])
def test_stock_blocks_give_the_class_token_of_the_head(fields):
    model, x = tiny_encoder(layout_side=3, layout_size=18, **fields), torch.rand(3, 3, 64, 64)
    backbone, layout = model.dinov2, Layout(model.config)
    torch.nn.init.normal_(layout.what.weight)
    before, trained = backbone(x).pooler_output, crown(backbone, stem(backbone, x, 0), 0, layout=layout).tokens[:, 0]

    backbone.encoder.layer.extend(layout.as_blocks(backbone.encoder.layer[-1]))

    torch.testing.assert_close(backbone(x).pooler_output, trained, atol=1e-4, rtol=0)
    assert (trained - before).abs().mean() > 0.1


def test_a_region_writes_how_it_differs_from_the_others():
    layout = Layout(tiny_encoder(layout_side=2, layout_size=4, num_attention_heads=4).config)
    tokens, shades = torch.zeros(1, 5, 32), torch.tensor([0.1, 0.2, 0.0, 0.5])
    tokens[0, 1:, 8:12], tokens[0, 1:, 20] = torch.eye(4), shades  # Where each patch is, and what it shows.
    layout.where.weight.data, layout.what.weight.data = 99 * torch.eye(32)[8:12], torch.eye(32)[20:21]

    written = layout(tokens)[0]

    seen = (shades - tokens[0, 1:].mean(1)) / tokens[0, 1:].std(1, correction=0)
    assert written[0, 0].tolist() == pytest.approx([*(GAIN * (seen - seen.mean())).tolist(), *[0] * 28], abs=1e-3)


def test_each_region_is_held_to_its_own_patches():
    wanted, looks = region_targets(2, 4), torch.randn(3, 4, 17).log_softmax(-1)

    quarters = wanted[:, 1:].view(4, 2, 2, 2, 2).sum((2, 4)).flatten(1)

    assert quarters.diagonal().min() > 0.9 and quarters.sum(1) == pytest.approx(1)
    assert focus_loss(looks).item() == pytest.approx(rel_entr(wanted.numpy(), looks.exp().numpy()).sum() / 12, 1e-5)


def test_a_run_saves_its_teacher_and_further_training_adds_no_more_blocks(tmp_path, tiles, tiny, monkeypatch):
    settings, save, x, taught = tiny | {"data": tiles, "layout_side": 9}, Networks.save, torch.rand(2, 3, 32, 32), []

    def watching(networks, folder):
        backbone, layout = networks.teacher["dinov2"], getattr(networks.teacher, "layout", None)
        taught.append(crown(backbone, stem(backbone, x.to(backbone.device), 0), 0, layout=layout).tokens[:, 0].cpu())
        save(networks, folder)

    monkeypatch.setattr(Networks, "save", watching)
    first = slidefree.train_simpler(out=tmp_path / "a", **settings | {"steps": "1,0,3,0"})
    second = slidefree.train_simpler(out=tmp_path / "b", **settings | {"steps": "0,0,1,0", "init": first})

    for folder, wanted in ((first, taught[2]), (second, taught[-1])):
        model, report = AutoModel.from_pretrained(folder, output_loading_info=True)
        assert type(model).__name__ == "Dinov2Model" and not any(report.values())
        assert (model.config.layout_side, model.config.num_hidden_layers) == (4, 2 + 16 // 2)  # Two heads a block.
        assert model.encoder.layer[-1].layer_scale1.lambda1.all()
        torch.testing.assert_close(model(x).pooler_output, wanted, atol=1e-4, rtol=0)
    with pytest.raises(slidefree.InputError, match="Lower --kept-share"):
        slidefree.train_simpler(out=tmp_path / "c", **settings | {"init": first, "kept_share": 0.8})
    exact, rounded = (
        slidefree.embed(he_scene((128, 128)), model=first, mpp=1, precision=each).features for each in ("fp32", "int8")
    )
    assert np.corrcoef(exact.ravel(), rounded.ravel())[0, 1] > 0.99  # Though most of the added weights are zero.
