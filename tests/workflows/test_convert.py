import json
import math

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoImageProcessor, AutoModel

import slidefree
from slidefree import InputError
from slidefree.hub.convert_stainer import FULL_MODEL, STYLE_MODEL, fusion_weight


def save_run(folder, weights, prototype, *, heads=2, prefix="checkpoints/0010_", **design):
    (folder / "checkpoints").mkdir(parents=True)
    coordinates = {f"net.modnet.{'inner_module.' * 4}trans_input.{a}_const": torch.zeros(1, 1024) for a in "xy"}
    torch.save(weights | coordinates, folder / f"{prefix}net_gen_ab.pth")
    torch.save({"style_token_ba": prototype, "style_token_ba_count": 7}, folder / f"{prefix}style_fusion_state.pth")
    generator = {"model": "vit-modnet", "model_args": {"n_heads": heads, "activ": "gelu", **design}}
    run = {"model": FULL_MODEL, "epochs": 200, "generator": generator, "data": {"datasets": [{"shape": [3, 512, 512]}]}}
    (folder / "config.json").write_text(json.dumps(run))
    return folder


@pytest.mark.parametrize("fused", [False, True])
def test_the_full_size_generator_matches_the_oracle(tmp_path, plain_stainer, fused):
    weights, prototype = plain_stainer.random_weights(), 0.5 + 2 * torch.randn(1, 384) if fused else None
    x = torch.rand(2, 3, 64, 96)

    slidefree.convert(save_run(tmp_path / "run", weights, prototype, heads=6), out=tmp_path / "model")

    model = AutoModel.from_pretrained(tmp_path / "model")
    with torch.no_grad():
        torch.testing.assert_close(model(x).images, plain_stainer.generate(weights, x, 6, prototype), atol=1e-4, rtol=0)
    assert model.config.mpp == 0.1625 and AutoImageProcessor.from_pretrained(tmp_path / "model").per_slice


def test_a_bare_file_needs_its_heads_and_another_design_is_refused(tmp_path, plain_stainer, cli):
    weights, x = plain_stainer.random_weights((8, 8, 16, 32), blocks=1), torch.rand(1, 3, 32, 32)
    torch.save(weights, tmp_path / "g.pth")

    assert "--heads" in cli("convert", tmp_path / "g.pth", "--out", tmp_path / "model")[2]
    assert cli("convert", tmp_path / "g.pth", "--out", tmp_path / "model", "--heads", 4)[0] == 0
    torch.testing.assert_close(
        AutoModel.from_pretrained(tmp_path / "model")(x).images, plain_stainer.generate(weights, x, 4)
    )
    with pytest.raises(InputError, match="modnet_activ is 'relu'"):
        slidefree.convert(save_run(tmp_path / "run", weights, None, modnet_activ="relu"), out=tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("model", "arguments", "epoch", "expected"),
    [
        ("uvcgan2", {}, 10, 0),
        (STYLE_MODEL, {"lambda_style_fusion": 0}, None, 1),
        (FULL_MODEL, {}, 170, 1),
        (FULL_MODEL, {}, 199, 0),
        (FULL_MODEL, {}, None, 0),
        (FULL_MODEL, {"lambda_style_fusion": 0}, 10, 0),
        (
            FULL_MODEL,
            {"style_fusion_inject": "add", "lambda_style_fusion": 0.5},
            50,
            0.5 * math.cos(math.pi * 25 / 199) ** 2,
        ),
    ],
)
def test_fusion_follows_the_authors_evaluation_scripts(model, arguments, epoch, expected):
    assert fusion_weight({"model": model, "epochs": 200, "model_args": arguments}, epoch) == pytest.approx(expected)


def timm_vit(**options):
    timm = pytest.importorskip("timm")
    if options.pop("swiglu", False):
        options |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU, "mlp_ratio": 2.66667 * 2}
    model = timm.models.VisionTransformer(img_size=48, embed_dim=48, depth=2, num_heads=3, num_classes=5, **options)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(
    "options", [{"init_values": 1e-5}, {}, {"no_embed_class": True, "qkv_bias": False}, {"swiglu": True}]
)
def test_a_timm_vit_keeps_its_features(tmp_path, options):
    vit, x = timm_vit(**options), torch.randn(2, 3, 48, 48)
    torch.save(vit.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}))

    slidefree.convert(tmp_path, out=tmp_path / "model", heads=3)

    expected = vit.forward_head(vit.forward_features(x), pre_logits=True)
    torch.testing.assert_close(
        AutoModel.from_pretrained(tmp_path / "model")(x).pooler_output, expected, atol=1e-4, rtol=0
    )
    assert list(AutoImageProcessor.from_pretrained(tmp_path / "model").image_std) == [0.25] * 3


@pytest.mark.parametrize("options", [{"reg_tokens": 2}, {"qk_norm": True}, {"pre_norm": True}, {"global_pool": "avg"}])
def test_a_vit_that_would_change_is_refused(tmp_path, options):
    save_file(timm_vit(**options).state_dict(), tmp_path / "model.safetensors")

    with pytest.raises(InputError, match="unconverted"):
        slidefree.convert(tmp_path, out=tmp_path / "model", heads=3)


def test_a_pickled_object_is_never_loaded(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weights": Payload()}, tmp_path / "bad.pth")

    with pytest.raises(InputError, match="could run code"):
        slidefree.convert(tmp_path / "bad.pth", out=tmp_path / "model")
    assert not (tmp_path / "ran").exists()
