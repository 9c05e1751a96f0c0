import json
import shutil

import numpy as np
import pytest
import tifffile
from datasets import load_dataset
from scipy import ndimage

import slidefree
from slidefree import BatchError, InputError, TileDataset, open_image
from slidefree.data.splits import Member, assign_splits
from slidefree.imaging.transform import Transform
from tests.support import save_ome


def pixels(row, name):
    return np.frombuffer(row[name], row[f"{name}_dtype"]).reshape(row[f"{name}_shape"])


@pytest.fixture
def aligned(tmp_path, simulated):
    for side in ("sim", "he"):
        shutil.copy(simulated / f"slides/{side}/C002a.ome.tif", tmp_path / f"{side}.ome.tif")
    (tmp_path / "pairs.csv").write_text("\ufeffH&E;SIM;Patient\r\n.\\he.ome.tif;sim.ome.tif;007\r\n", "utf-8")
    return tmp_path


def test_splits_never_share_a_group_and_ignore_the_order():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        members = [Member(f"p{group}", "", "") for group in rng.integers(0, 5 + 3 * seed, 200)]

        splits = assign_splits(members)

        assert len(set(zip(members, splits, strict=True))) == len(set(members))
        assert set(splits) == {"train", "validation", "test"} and assign_splits(members[::-1]) == splits[::-1]


def test_registered_pairs_round_trip_pixel_for_pixel(aligned, cli):
    assert cli("dataset", "pairs", aligned / "pairs.csv", "--out", aligned / "out", "--tile-size", 64)[0] == 0

    rows, ours = load_dataset(str(aligned / "out"), cache_dir=aligned / "cache")["train"], TileDataset(aligned / "out")
    assert 30 < len(rows) == len(ours) < 64 and set(rows["patient"]) == {"007"}
    for side in ("he", "sim"):
        whole = open_image(aligned / f"{side}.ome.tif").plane()
        for row, own in zip(rows, ours, strict=True):
            for tile in (pixels(row, side), own[side]):
                np.testing.assert_array_equal(tile, whole[row["y"] :, row["x"] :][:64, :64], strict=True)


def test_changed_inputs_never_give_stale_rows(aligned, capsys):
    def build():
        return TileDataset(slidefree.dataset_pairs(aligned / "pairs.csv", out=aligned / "out", aligned=True))[0]["sim"]

    first = build()
    build()
    assert "already done" in capsys.readouterr().err
    save_ome(
        aligned / "sim.ome.tif", open_image(aligned / "sim.ome.tif").plane().transpose(2, 0, 1) + 7, "CYX", mpp=0.5
    )

    np.testing.assert_array_equal(build(), first + 7)


def test_pairs_are_registered_on_the_way_and_a_bad_one_is_listed(tmp_path, simulated):
    folder, slides = simulated / "pairs", simulated / "slides"
    lines = [
        "he,sim,split",
        f"{folder}/P001_he.ome.tif,{folder}/P001_sim.ome.tif,train",
        f"{folder}/P002_he.ome.tif,{folder}/P003_sim.ome.tif,test",
        f",{slides}/sim/C001a.ome.tif,val",
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(lines))

    with pytest.raises(BatchError, match=r"1 of 3(.|\n)*P002_he.*does not match"):
        slidefree.dataset_pairs(tmp_path / "pairs.csv", out=tmp_path / "out", tile_size=48, tile_mpp=1)

    assert set(load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")) == {"train", "validation"}
    rows = TileDataset(tmp_path / "out")
    truth = Transform.from_json(json.loads((simulated / "truth/transforms/P001.json").read_text()))
    scanned = ndimage.gaussian_filter(open_image(folder / "P001_he.ome.tif").plane()[..., 1] * 1.0, 0.8)
    centres = np.dstack(np.meshgrid(*[np.arange(1, 96, 2)] * 2)).reshape(-1, 2)
    assert len(rows) > 15
    for row in rows:
        x, y = truth.inverse(centres + np.array([row["x"], row["y"]])).T - 0.5
        assert (
            np.corrcoef(row["he"][..., 1].ravel(), ndimage.map_coordinates(scanned, [y, x], order=1, mode="nearest"))[
                0, 1
            ]
            > 0.95
        )
    assert TileDataset(tmp_path / "out", "validation")[0]["he"] is None


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,b,p1,train\nc,d,P1,test", "line 3: P1 is in test here and in train at .*line 2"),
        ("a,b,p1,\na,d,p2,", "line 3: a is also listed at line 2"),
        ("a,b,p1,\nc,d,,", "line 3: has no patient"),
        ("a,b,p1,tune", "line 2: the split is 'tune'"),
    ],
)
def test_a_table_that_could_leak_is_refused(tmp_path, rows, message):
    (tmp_path / "pairs.csv").write_text(f"he,sim,patient,split\n{rows}")

    with pytest.raises(InputError, match=message):
        slidefree.dataset_pairs(tmp_path / "pairs.csv", out=tmp_path / "out")


def test_the_authors_layout_with_its_quirks(tmp_path):
    rng, written = np.random.default_rng(0), {}
    names = {
        "BIT/trainA/MUSE_BIT_s1_img=0_P=1.tif": ("train", "s1", 0, 0),
        "BIT/trainA/MUSE_BIT_s1_img=0_P=2.tif.tif": ("train", "s1", 0, 20),
        "BIT/testA/S1_img_10_p=2.TIF": ("train", "s1", 10, 20),
        "BIT/testA/s2_img=3_P=1.tif": ("test", "s2", 3, None),
        "FFPE_HE/trainB/any name.tif": ("train", None, None, None),
    }
    for subset in ("duodenum crypts", "kidney"):
        for name, key in names.items():
            (path := tmp_path / "in" / subset / name).parent.mkdir(parents=True, exist_ok=True)
            x = rng.integers(0, 256, (32, 32), np.uint8)
            written[subset.replace(" ", "_"), *key] = np.dstack([x, 255 - x, x])
            tifffile.imwrite(path, np.dstack([x, 255 - x, x]))
        metadata = (
            "# Original size: width=52, height=32\r\ns1_img=10_P=1.tif,0,0,32,32\r\ns1_img=10_P=2.tif,20,0,32,32\r\n"
        )
        (tmp_path / "in" / subset / "BIT/trainA/s1_patches_stitch_metadata.txt").write_bytes(metadata.encode())

    out = slidefree.dataset_histobit3d(tmp_path / "in", out=tmp_path / "out")

    for config in ("duodenum_crypts", "kidney"):
        for split, rows in load_dataset(str(out), config, cache_dir=tmp_path / "cache").items():
            for row in rows:
                np.testing.assert_array_equal(
                    pixels(row, "image"), written.pop((config, split, row["source"], row["z"], row["x"]))
                )
                assert (row["preprocessed"], row["mpp"]) == (row["domain"] == "bit", 0.1625)
    assert not written


def test_whole_volumes_round_trip_and_he_is_brought_to_their_pixel_size(tmp_path, simulated, cli):
    folder = simulated / "volumes"
    options = [part for name in ("he", "fluorescence") for part in (f"--{name}", folder / name)]
    options += ["--volumes", folder / "bit", "--splits", folder / "splits.csv", "--he-mpp", 0.25, "--tile-size", 64]

    assert cli("dataset", "histobit3d", "--out", tmp_path, *options)[0] == 0

    rows = TileDataset(tmp_path, "test")
    assert set(rows.column("source")) == {"V003", "H002"} and not any(rows.column("preprocessed"))
    for column, kind in (("image", "bit"), ("fluorescence", "fluorescence")):
        whole = open_image(folder / f"{kind}/V003.ome.tif").volume()
        joined = np.zeros_like(whole)
        for row in (row for row in rows if row["domain"] == "bit"):
            joined[row["z"], row["y"] :, row["x"] :][:64, :64] = row[column]
        np.testing.assert_array_equal(joined, whole)
    he = [row for row in rows if row["domain"] == "he"]
    expected = open_image(folder / "he/H002.ome.tif").plane()[:128, :128].reshape(64, 2, 64, 2, 3).mean((1, 3))
    assert len(he) == 16 and he[0]["mpp"] == 0.5 and np.abs(he[0]["image"] - expected).mean() < 2
