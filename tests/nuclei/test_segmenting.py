import numpy as np
import pytest
import tifffile

import slidefree
from slidefree.imaging.nuclei.merge import merge_views
from slidefree.metrics.nuclei import nuclei_scores
from tests.support import read_csv, save_ome

EMBRYO = {"mpp": 0.8, "z_step": 2}
PINNED = 0.9667, 0.9143, 75.23  # Its Dice, F1 and mean volume on a simulated stain.


def relabelled(labels, axis=0):
    rng = np.random.default_rng(axis)
    planes = [np.r_[0, 1 + rng.permutation(labels.max())][plane] for plane in np.moveaxis(labels, axis, 0)]
    return np.stack(planes, axis).astype(np.uint16)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2, 0.5, 0.5)])
@pytest.mark.parametrize("step", [(14, 0, 0), (0, 0, 14), (10, 10, 0)])
@pytest.mark.parametrize("axes", [(0,), (0, 1, 2)])
def test_touching_balls_stay_two_even_if_stacked(balls, spacing, step, axes):
    truth = balls([(10, 10, 10, 8), (*np.add(10, step), 8)], [round(36 / s) for s in spacing], spacing)

    scores = nuclei_scores(merge_views({axis: relabelled(truth, axis) for axis in axes}, spacing), truth, spacing, 0.85)

    assert (scores["dice"], scores["nuclei"], scores["kept"]) == (1, 2, 2)


def test_a_lobed_nucleus_stays_whole_and_far_ones_apart(balls):
    lobed = balls([(8, 10, 10, 7), (8, 10, 22, 7)], (24, 20, 32), (1, 1, 1)) > 0
    masks = lobed * np.uint8(5)
    masks[20, 1:4, 1:4], masks[22, 1:4, 1:4] = 5, 7  # With an empty plane between them.

    merged = merge_views({0: masks}, (1, 1, 1))

    assert len(np.unique(merged[lobed])) == 1 and merged.max() == 3


def test_two_views_outvote_a_slice_that_one_lost(balls):
    truth = balls([(10, 10, 10, 8)], (21, 21, 21), (1, 1, 1))
    broken = truth * (np.arange(21) != 10)[:, None, None]

    assert (merge_views({0: broken, 1: truth, 2: truth}, (1, 1, 1)) == truth).all()


def test_the_real_embryos_masks_merge_into_their_nuclei(data):
    for path in sorted(data.glob("bbbc050-nuclei-3d/*labels.tif")):
        truth = tifffile.imread(path)

        merged = slidefree.nuclei(relabelled(truth), from_masks=True, **EMBRYO)

        assert nuclei_scores(merged, truth, (2, 0.8, 0.8))["f1"] >= 0.95, path.name


def test_the_classical_segmenter_on_real_images(data):
    for image in sorted(data.glob("bbbc050-nuclei-3d/emb2*image.tif")):
        truth = image.with_name(image.name.replace("image", "labels"))
        assert slidefree.evaluate_nuclei(image, truth, segmenter="classical", **EMBRYO)["dice"] >= 0.75
    for image in sorted(data.glob("monuseg-sample/*he.tif")):
        truth = image.with_name(image.name.replace("he.tif", "labels.png"))
        assert slidefree.evaluate_nuclei(image, truth, segmenter="classical", mpp=0.25)["dice"] >= 0.76


def test_the_classical_segmenter_is_frozen(simulated):
    stain, truth = (simulated / f"truth/{kind}/V001.ome.tif" for kind in ("he", "nuclei"))

    scores = slidefree.evaluate_nuclei(stain, truth, segmenter="classical")

    assert (scores["dice"], scores["f1"], scores["mean_volume_um3"]) == pytest.approx(PINNED, rel=2e-3)


@pytest.mark.parametrize("kind", ["uint8", "12-bit", "float"])
def test_planted_nuclei_get_their_true_places_and_volumes(balls, tmp_path, cli, kind):
    spheres = [(8, 12, 14, 4), (12, 30, 140, 5)]
    truth = balls(spheres, (21, 160, 640), (1, 0.25, 0.25))
    scene = 0.1 + 0.6 * (truth > 0) + np.random.default_rng(0).normal(0, 0.02, truth.shape)
    scene[3, 100, 300], scene[4, 90, 200] = 15, np.nan if kind == "float" else 0
    pixels = scene if kind == "float" else (scene * 255).clip(0, 255) if kind == "uint8" else scene * 4095
    stack = np.stack([np.ones_like(pixels), pixels], 1).astype({"uint8": "u1", "12-bit": "u2", "float": "f4"}[kind])
    path = save_ome(tmp_path / "a.ome.tif", stack, "ZCYX", mpp=0.25, z_step=1, names=["eosin", "Hoechst"])

    assert cli("nuclei", path, "--out", tmp_path / "n.ome.tif", "--segmenter", "classical")[0] == 0

    written, rows = slidefree.open_image(tmp_path / "n.ome.tif"), read_csv(tmp_path / "n.csv")
    assert (written.mpp, written.z_step, written.shape) == (0.25, 1, truth.shape)
    assert (written.read(0, 0, 80, 320, z=12, level=1) == written.plane(12)[::2, ::2]).all()
    for row, (z, y, x, radius) in zip(rows, spheres, strict=True):
        assert [float(row[f"{axis}_um"]) for axis in "zyx"] == pytest.approx([z + 0.5, y + 0.125, x + 0.125], abs=0.1)
        assert float(row["volume_um3"]) == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.2)


@pytest.mark.parametrize("colour", [(240, 240, 240), (235, 160, 200), (30,), (0,)])
def test_glass_eosin_and_noise_hold_no_nuclei(colour):
    noise = np.random.default_rng(0).normal(0, 4 * any(colour), (4, 120, 120, len(colour)))

    assert not slidefree.nuclei(
        (colour + noise).clip(0, 255).astype("u1").squeeze(),
        segmenter="classical",
        mpp=0.5,
        z_step=1,
        axes="ZYXS"[: 3 + (len(colour) > 1)],
    ).any()


def test_wrong_inputs_are_named_and_the_users_table_is_kept(simulated, tmp_path, cli):
    picture = simulated / "volumes/bit/V001.ome.tif"
    (tmp_path / "labels.csv").write_text("slide,label\n")

    assert "Drop --from-masks" in cli("nuclei", picture, "--from-masks", "--out", tmp_path / "a.ome.tif")[2]
    assert (
        "labels.csv: exists" in cli("nuclei", picture, "--segmenter=classical", "--out", tmp_path / "labels.ome.tif")[2]
    )
    assert [path.name for path in tmp_path.iterdir()] == ["labels.csv"]
