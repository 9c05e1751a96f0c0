"""A GPU against the CPU. They need only the minimal environment."""

import numpy as np
import pytest
import torch

import slidefree
from tests.support import cosines, he_scene, psnr, texture, tiny_deep_stainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_stain_agrees_with_the_cpu(stainer, tmp_path, monkeypatch):
    volume, models = 999 * texture((4, 200, 300)), (stainer, tiny_deep_stainer(tmp_path))
    on_gpu = [slidefree.stain(volume, model=model, z_step=1) for model in models]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    for ours, model in zip(on_gpu, models, strict=True):
        assert psnr(ours, slidefree.stain(volume, model=model, z_step=1, precision="fp32")) > 45


def test_embed_agrees_with_the_cpu(encoder, monkeypatch):
    on_gpu = slidefree.embed(he_scene(), model=encoder, mpp=2).features
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    assert cosines(on_gpu, slidefree.embed(he_scene(), model=encoder, mpp=2, precision="fp32").features).min() > 0.999


def test_stain_goes_on_when_the_memory_runs_out(capsys):
    model, volume = slidefree.BitStainerModel(slidefree.BitStainerConfig()).eval().cuda(), texture((512, 4000))
    expected = slidefree.stain(volume, model=model)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        squeezed = slidefree.stain(volume, model=model)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)

    assert "memory ran out" in capsys.readouterr().err
    np.testing.assert_allclose(squeezed, expected, atol=2)
