import pytest
import torch
import torch.nn.functional as F

from slidefree import BitStainerConfig, BitStainerModel
from slidefree.models.stainer.layers_bit_stainer import ModulatedConv, UpsampleConv
from slidefree.models.stainer.modeling_bit_stainer import adain
from slidefree.models.stainer.winograd import winograd
from tests.support import tiny_stainer


def test_the_default_generator_has_the_papers_size_and_initialisation():
    model = BitStainerModel(BitStainerConfig())

    assert (model.num_parameters(), sum(p.numel() for p in model.bottleneck.parameters())) == (32_192_231, 21_738_252)
    assert all(p == 0 for name, p in model.named_parameters() if name.endswith("gate"))
    parts = model.decoder[3].up.weight, model.bottleneck.blocks[0].qkv.weight, model.bottleneck.style_token
    assert [part.std().item() for part in parts] == pytest.approx([0.02, 0.036, 1], rel=0.15)


def test_the_folded_upsampling_equals_doubling_and_convolving():
    layer, x = UpsampleConv(5), torch.randn(2, 5, 7, 4)

    torch.testing.assert_close(
        layer(x), F.conv2d(F.interpolate(x, scale_factor=2), layer.weight, layer.bias, padding=1)
    )


def test_modulation_equals_a_convolution_with_each_samples_own_weights():
    layer, x, style = ModulatedConv(4, 6, 8), torch.randn(3, 4, 9, 9), torch.randn(3, 8)
    layer.gate.data.fill_(0.7)

    for i, y in enumerate(layer(x, style)):
        weight = layer.conv.weight * (1 + 0.7 * layer.affine(style[i]))[:, None, None]
        norm = (weight.square().sum((1, 2, 3)) + 1e-6).sqrt()
        expected = F.conv2d(x[i], weight / norm[:, None, None, None], layer.conv.bias / norm, padding=1)
        torch.testing.assert_close(y, F.leaky_relu(expected))


def test_adain_is_instance_norm_with_the_prototypes_moments():
    style, prototype = torch.randn(3, 50), 2 + 3 * torch.randn(50)

    expected = F.layer_norm(style, (50,), eps=0) * prototype.std(correction=0) + prototype.mean()

    torch.testing.assert_close(adain(style, prototype), expected, atol=1e-4, rtol=0)


def test_fusion_acts_only_when_asked_and_weighted():
    model, x = tiny_stainer(), torch.rand(1, 3, 37, 50)
    fused, unfused = model(x).images, model(x, fuse_style=False).images
    model.fusion_weight.zero_()

    assert fused.shape == x.shape and (fused - unfused).abs().max() > 1e-3
    torch.testing.assert_close(model(x).images, unfused)


def test_winograds_convolution_and_its_gradients_equal_the_direct_ones():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 8, 12), (7, 5, 3, 3), (7,))]

    ours, direct = winograd(*inputs), torch.nn.functional.conv2d(*inputs, padding=1)

    torch.testing.assert_close(ours, direct, atol=1e-4, rtol=0)
    gradients = (torch.autograd.grad(y.sin().sum(), inputs) for y in (ours, direct))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)
