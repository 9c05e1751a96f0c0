import json

import numpy as np
import PIL.Image
import pytest
import torch
import torch_fidelity
from torch_fidelity import feature_extractor_inceptionv3 as inception
from torch_fidelity import metric_fid, metric_kid

import slidefree
from slidefree.metrics.realism import frechet_distance, kernel_distance
from tests.support import he_scene, save_ome


@pytest.mark.parametrize("sizes", [(300, 200, 32), (40, 40, 96), (1100, 60, 8)])
def test_the_distances_are_torch_fidelitys(sizes):
    rng = np.random.default_rng(0)
    a, b = (np.abs(rng.normal(shift, 1, (count, sizes[2]))) for count, shift in zip(sizes, (0, 0.5), strict=False))
    sides = [torch.from_numpy(side) for side in (a, b)]

    fid = metric_fid.fid_statistics_to_metric(*map(metric_fid.fid_features_to_statistics, sides), verbose=False)
    kid = metric_kid.kid_features_to_metric(*sides, kid_subset_size=min(sizes[:2]), verbose=False)

    assert frechet_distance(a, b) == pytest.approx(fid["frechet_inception_distance"], rel=1e-4)
    assert kernel_distance(a, b) == pytest.approx(list(kid.values()), rel=1e-4, abs=1e-9)


def test_folders_score_as_in_torch_fidelity_with_the_same_network(tmp_path, cli, monkeypatch):
    with monkeypatch.context() as patch:  # Only to draw random weights of the right shapes.
        patch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        tensors = inception.FeatureExtractorInceptionV3("inception", ["2048"]).state_dict()
    torch.manual_seed(0)
    for tensor in (tensor for tensor in tensors.values() if tensor.ndim == 4):
        torch.nn.init.kaiming_normal_(tensor)
    torch.save(tensors, weights := tmp_path / "inception.pth")
    for name, glass in (("fake", (200, 242, 242)), ("real", (242, 242, 242))):
        (tmp_path / name).mkdir()
        for seed in range(4):
            PIL.Image.fromarray(he_scene((48, 64), glass, seed)).save(tmp_path / name / f"{seed}.png")

    ours = json.loads(
        cli("evaluate", "realism", tmp_path / "fake", tmp_path / "real", "--weights", weights, "--json")[1]
    )

    folders = {"input1": str(tmp_path / "fake"), "input2": str(tmp_path / "real"), "kid_subset_size": 4}
    quiet = {"cuda": False, "verbose": False, "cache": False, "save_cpu_ram": True}
    theirs = torch_fidelity.calculate_metrics(**folders, **quiet, kid=True, feature_extractor_weights_path=weights)
    assert ours["kid"] == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-3)
    assert ours["fid"] > 0 and (ours["fake_tiles"], ours["real_tiles"], ours["floor_size"]) == (4, 4, 2)


def test_other_features_are_never_called_fid_and_scale_and_depth_do_not_count(simulated, encoder, tmp_path):
    slide = slidefree.open_image(simulated / "slides/he/C001a.ome.tif").plane()
    real = save_ome(tmp_path / "real.ome.tif", slide, "YXS", mpp=0.5)
    same = save_ome(tmp_path / "same.ome.tif", slide.repeat(2, 0).repeat(2, 1) * np.uint16(257), "YXS", mpp=0.25)
    green = save_ome(tmp_path / "green.ome.tif", np.stack([slide[..., [1, 0, 2]]] * 2), "ZYXS", mpp=0.5)

    near, far = (slidefree.evaluate_realism(fake, real, features=str(encoder), tile_size=32) for fake in (same, green))

    assert not any("fid" in key or "kid" in key for key in near) and near["features"] == encoder.name
    assert near["frechet_distance"] < near["frechet_distance_floor"] < far["frechet_distance_at_floor_size"]
    assert far["fake_tiles"] == 2 * far["real_tiles"] < 2 * slide[::32, ::32, 0].size  # Glass is left out.


def test_without_inceptions_weights_the_alternative_is_named(simulated, cli, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", unreachable)

    status, output, errors = cli("evaluate", "realism", simulated / "truth/he", simulated / "volumes/he")

    assert (status, output) == (1, "") and "--features dinov2" in errors
