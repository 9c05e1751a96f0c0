import csv

import numpy as np
import pytest
from scipy import ndimage

import slidefree
from benchmarks.simulator import best_threshold_dice
from slidefree import open_image
from slidefree.data.simulator.anatomy import TissueClass
from slidefree.data.simulator.cohorts import PRESETS, Cohort
from slidefree.data.simulator.microscopes import phase_contrast
from slidefree.provenance import make_record


def volume(folder, name):
    return open_image(folder / f"{name}.ome.tif").volume()


def test_a_seed_gives_the_same_specimens_alone_or_together(tmp_path, simulated):
    same, other = (
        slidefree.simulate(out=tmp_path / str(seed), preset="tiny", parts="volumes", seed=seed) for seed in (0, 1)
    )

    np.testing.assert_array_equal(volume(same, "volumes/bit/V002"), volume(simulated, "volumes/bit/V002"))
    assert not np.array_equal(volume(other, "volumes/bit/V002"), volume(same, "volumes/bit/V002"))


def test_a_nucleus_changes_sign_through_focus():
    z, y, x = np.indices((21, 64, 64)) - np.array([10, 32, 32])[:, None, None, None]
    sphere = np.float32(0.02 * (np.sqrt(z**2 + (y / 2) ** 2 + (x / 2) ** 2) < 3))

    contrast = phase_contrast(sphere, 0.5, 1)[:, 29:36, 29:36].mean((1, 2))

    assert contrast[15] > 0.05 and abs(contrast[10]) < 1e-5
    np.testing.assert_allclose(contrast, -contrast[::-1], atol=1e-5)


def test_the_truth_matches_the_images_and_a_threshold_does_not_find_it(simulated):
    for name in ("V001", "V002", "V003"):
        nuclei = volume(simulated, f"truth/nuclei/{name}")[..., 0] > 0

        assert best_threshold_dice(volume(simulated, f"volumes/bit/{name}")[..., 0], nuclei) < 0.4
        assert best_threshold_dice(volume(simulated, f"truth/he/{name}")[..., 0], nuclei) > 0.9
        assert best_threshold_dice(volume(simulated, f"volumes/fluorescence/{name}")[..., 0], nuclei) > 0.6


def test_only_tumour_slides_hold_tumour_and_in_the_stated_share(simulated):
    with (simulated / "labels.csv").open() as labels, (simulated / "truth/tumour.csv").open() as shares:
        for label, share in zip(csv.DictReader(labels), csv.DictReader(shares), strict=True):
            classes = volume(simulated, f"truth/classes/{label['slide']}")
            found = np.mean(classes[classes > 0] == TissueClass.TUMOUR)

            assert found == pytest.approx(float(share["tumour_share"]), abs=0.02)
            assert (found > 0) == (label["label"] == "tumour")


@pytest.mark.parametrize("seed", [0, 7])
def test_the_benchmarks_test_data_is_frozen(tmp_path, seed):
    """The figures were taken when the preset was frozen. If they move, results are no longer comparable."""
    cohort = Cohort(tmp_path, PRESETS["benchmark"], seed, make_record("simulate"))
    cohort._volume(24, "test")
    figures = [
        volume(tmp_path, "truth/nuclei/V025").max(),
        ndimage.laplace(volume(tmp_path, "volumes/bit/V025") * 1.0).std(),
    ]
    if not seed:
        cohort._labelled_patient(1)
        figures += [volume(tmp_path, f"slides/{kind}/C002a").std() for kind in ("sim", "he")]

    assert figures == pytest.approx([167, 424.4, 688.0, 44.86][: len(figures)], rel=0.005)
