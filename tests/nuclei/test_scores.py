import json
import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

import slidefree
from benchmarks.common import monai_metrics
from slidefree.metrics.nuclei import nuclei_scores
from tests.support import save_ome


@pytest.fixture
def cubes():
    a = np.zeros((10, 40, 40), np.uint8)
    a[2:8, 5:15, 5:15] = 255
    b = a.copy()
    b[4:7, 30:33, 30:33] = 255
    return a, b


def test_the_published_fixture_through_the_command(cubes, tmp_path, cli):
    truth = save_ome(tmp_path / "a.ome.tif", cubes[0], "ZYX", mpp=0.5, z_step=2)
    predicted = save_ome(tmp_path / "b.ome.tif", cubes[1], "ZYX")

    scores = json.loads(cli("evaluate", "nuclei", predicted, truth, "--json")[1])

    expected = {"dice": 0.97800, "hd95_um": 11.6726, "hd95_pooled_um": 0, "mean_volume_um3": 627 * 0.5 / 2}
    expected |= {"f1": 2 / 3, "invented": 1, "invented_outright": 1, "missed": 0}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_dice_and_hd95_are_monais(seed):
    metrics = monai_metrics()
    rng = np.random.default_rng(seed)
    shape, spacing = ((9, 30, 25), (40, 33))[seed % 3 == 2], rng.uniform(0.3, 2, 3)[seed % 3 == 2 :].tolist()
    a, b = (ndimage.gaussian_filter(rng.normal(size=shape), 2) > level for level in (0.02, 0.08))

    scores = nuclei_scores(a, b, spacing)

    sides = [torch.from_numpy(mask)[None, None] for mask in (a, b)]
    hd95 = metrics.compute_hausdorff_distance(*sides, include_background=True, percentile=95, spacing=spacing)
    assert scores["hd95_um"] == pytest.approx(hd95.item(), rel=1e-5)
    assert scores["dice"] == pytest.approx(metrics.compute_dice(*sides).item())


def test_empty_masks_give_the_stated_values_as_valid_json(cubes, tmp_path, cli):
    full, empty = (save_ome(tmp_path / f"{n}.ome.tif", cubes[0] * n, "ZYX", mpp=1, z_step=1) for n in (1, 0))

    one, both = (
        json.loads(cli("evaluate", "nuclei", empty, truth, "--json")[1], parse_constant=pytest.fail)
        for truth in (full, empty)
    )

    assert [one[name] for name in ("dice", "hd95_um", "f1", "missed")] == [0, math.inf, 0, 1]
    assert [both[name] for name in ("dice", "hd95_um", "f1", "mean_volume_um3")] == [1, None, 1, None]
    assert math.isnan(slidefree.evaluate_nuclei(empty, empty)["hd95_um"])


@pytest.mark.parametrize("iou", [0.2, 0.5])
def test_as_many_nuclei_are_paired_as_by_brute_force(iou):
    rng = np.random.default_rng(0)
    a = rng.integers(40, size=(2, 5, 5)).repeat(3, 0).repeat(6, 1).repeat(6, 2) * 1000
    b = np.roll(a, 2, 2) // 1000
    close = np.array(
        [
            [((a == i) & (b == j)).sum() >= iou * ((a == i) | (b == j)).sum() for j in np.unique(b[b > 0])]
            for i in np.unique(a[a > 0])
        ]
    )

    scores = nuclei_scores(a, b, (1, 1, 1), iou)

    kept = close[linear_sum_assignment(close, maximize=True)].sum()
    assert (scores["kept"], scores["invented"], scores["missed"]) == (kept, len(close) - kept, close.shape[1] - kept)
    assert scores["mean_volume_um3"] == pytest.approx((a > 0).sum() / len(close))


def test_one_field_on_two_grids_is_compared_and_two_fields_are_not(cubes, tmp_path):
    coarse = save_ome(tmp_path / "a.ome.tif", cubes[1], "ZYX", mpp=0.5, z_step=2)
    fine = save_ome(tmp_path / "b.ome.tif", cubes[1].repeat(2, 1).repeat(2, 2), "ZYX", mpp=0.25, z_step=2)

    assert slidefree.evaluate_nuclei(fine, coarse)["dice"] == 1
    with pytest.raises(slidefree.InputError, match="spans 20 × 40 × 40 µm"):
        slidefree.evaluate_nuclei(fine, coarse, predicted_mpp=0.5)
    with pytest.raises(slidefree.InputError, match="--z-step"):
        slidefree.evaluate_nuclei(*cubes, mpp=1)


def test_the_evaluate_modules_load_offline_and_give_the_same(cubes, monkeypatch, tmp_path):
    import evaluate

    for name, value in (("HF_EVALUATE_OFFLINE", True), ("HF_UPDATE_DOWNLOAD_COUNTS", False)):
        monkeypatch.setattr(evaluate.config, name, value)
    monkeypatch.setattr(evaluate.config, "HF_MODULES_CACHE", tmp_path)
    features = np.random.default_rng(0).normal(size=(12, 4))
    cases = {
        "nuclei": (cubes[1], cubes[0], {"spacing": [2, 0.5, 0.5]}, "hd95_um", 11.6726),
        "realism": (features + 1, features, {}, "frechet_distance", 4),
        "alignment": (features, 2 * features, {}, "recall_at_1", 1),
        "classification": (np.eye(2)[[0, 1, 1, 1]], [0, 0, 1, 1], {"patients": list("abcd")}, "accuracy", 0.75),
    }

    for name, (predictions, references, options, key, expected) in cases.items():
        module = evaluate.load(slidefree.metric_path(name), cache_dir=str(tmp_path))
        assert module.compute(predictions=predictions, references=references, **options)[key] == pytest.approx(
            expected, 1e-5
        )
