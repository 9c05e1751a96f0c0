import json

import cv2
import numpy as np
import pytest
import tifffile
from scipy import ndimage

import slidefree
from benchmarks.distortion import distort, errors_px
from slidefree import InputError, open_image
from slidefree.imaging.transform import Transform, warped
from tests.support import he_scene, texture


def pair(simulated, name):
    truth = Transform.from_json(json.loads((simulated / f"truth/transforms/{name}.json").read_text()))
    return simulated / f"pairs/{name}_sim.ome.tif", simulated / f"pairs/{name}_he.ome.tif", truth


def median_error(result, truth):
    points = np.random.default_rng(0).uniform(140, 500, (300, 2))
    return np.median(np.linalg.norm(truth(Transform.from_json(result)(points)) - points, axis=1))


def random_transform(seed):
    rng = np.random.default_rng(seed)
    return Transform(np.eye(2, 3) + rng.normal(0, 0.2, (2, 3)), (90, 120), rng.normal(0, 2, (6, 7, 2)))


@pytest.mark.parametrize("seed", range(5))
def test_a_transform_and_its_inverse_cancel(seed):
    transform, points = random_transform(seed), np.random.default_rng(seed).uniform(-20, 140, (50, 2))

    np.testing.assert_allclose(transform.inverse(transform(points)), points, atol=1e-6)


def test_warping_matches_scipy(monkeypatch):
    monkeypatch.setattr("slidefree.imaging.transform.BLOCK", 50)
    pixels, transform = texture((150, 170, 5), 0).astype(np.float32), random_transform(0)
    pixels = ndimage.gaussian_filter(pixels, (3, 3, 0))
    x, y = transform(np.dstack(np.meshgrid(np.arange(120), np.arange(90))).reshape(-1, 2) + 0.5).T - 0.5
    inside = (np.minimum(x, y) > 3) & (np.maximum(x, y) < 146)

    result = warped(open_image(pixels), transform).plane().reshape(-1, 5)

    np.testing.assert_allclose(result[inside, 4], ndimage.map_coordinates(pixels[..., 4], [y, x])[inside], atol=2e-3)


def test_a_simulated_pair_is_aligned_and_reported(tmp_path, simulated, cli):
    sim, he, truth = pair(simulated, "P001")
    (hostile := tmp_path / "<b>=1+1.ome.tif").write_bytes(he.read_bytes())

    assert cli("register", sim, hostile, "--out", tmp_path / "out")[0] == 0

    result = json.loads((tmp_path / "out/transform.json").read_text())
    assert median_error(result, truth) < 1 and result["error_um"] < 1 and result["mirrored"] == truth.mirrored
    registered, fixed = open_image(tmp_path / "out/registered.ome.tif"), open_image(sim)
    assert (registered.shape, registered.mpp) == ((640, 640, 3), 0.5)
    assert np.corrcoef(registered.plane()[..., 0].ravel(), fixed.plane()[..., 0].ravel())[0, 1] < -0.7
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;=1+1" in page and "<b>" not in page
    assert "already done" in cli("register", sim, hostile, "--out", tmp_path / "out")[2]


def test_confidence_falls_where_the_tissue_differs(tmp_path, simulated):
    sim, he, _ = pair(simulated, "P002")
    pixels = open_image(sim).plane().copy()
    pixels[120:320, 120:320] = open_image(pair(simulated, "P001")[0]).plane()[250:450, 250:450]

    slidefree.register(pixels, he, out=tmp_path, mpp=0.5)

    confidence = cv2.resize(tifffile.imread(tmp_path / "confidence.ome.tif"), (640, 640))
    assert confidence[180:260, 180:260].mean() < 0.4 < 0.8 < confidence[490:570, 290:390].mean()


def test_landmarks_start_what_the_search_cannot_find(tmp_path, simulated):
    sim, he, truth = pair(simulated, "P003")
    points = np.array([[200, 200], [450, 220], [300, 460], [420, 400]])
    clicked = truth.inverse(points) + np.random.default_rng(0).normal(0, 4, (4, 2))
    np.savetxt(
        tmp_path / "l.csv",
        np.hstack([points, clicked]),
        "%.1f",
        ",",
        header="fixed_x,fixed_y,moving_x,moving_y",
        comments="",
    )

    with pytest.raises(InputError, match="does not match"):
        slidefree.register(sim, he, out=tmp_path / "out", moving_mpp=1.5)
    result = slidefree.register(sim, he, out=tmp_path / "out", moving_mpp=1.5, landmarks=tmp_path / "l.csv")

    assert median_error(result, truth) < 1


def test_unrelated_and_empty_slides_are_refused(tmp_path, simulated):
    sim = pair(simulated, "P001")[0]

    for moving, message in [(pair(simulated, "P002")[1], "does not match"), (he_scene() * 0 + 255, "no tissue")]:
        with pytest.raises(InputError, match=message):
            slidefree.register(sim, moving, out=tmp_path / "out", mpp=0.5)
    assert not list(tmp_path.iterdir())


def test_a_real_core_after_a_random_distortion(tmp_path, data):
    cores = data / "shg-he-cores/aligned"
    moving, origins = distort(tifffile.imread(cores / "05_he.tif"), seed=5)

    result = slidefree.register(cores / "05_shg.tif", moving, out=tmp_path, mpp=2)

    assert np.median(errors_px(Transform.from_json(result), moving, origins)) <= 2
    with pytest.raises(InputError, match="does not match"):
        slidefree.register(cores / "01_shg.tif", cores / "04_he.tif", out=tmp_path / "other", mpp=2)
