import h5py
import numpy as np
import pytest

import slidefree
from slidefree.workflows.ablate_simpler import _equal_time_steps
from tests.support import read_csv, save_bag, tiny_encoder


def test_encoders_share_folds_and_transfer_is_scored_on_unseen_patients(planted, tmp_path, browser):
    rng = np.random.default_rng(1)
    for path in sorted((planted / "features").iterdir()):
        with h5py.File(path) as file:
            features = file["features"][:]
        save_bag(tmp_path / "blind" / path.name, rng.normal(size=(10, 8)), encoder="blind")
        save_bag(tmp_path / "sim" / path.name, features + 0.3 * rng.normal(size=features.shape))
    (tmp_path / "blind/s07.h5").unlink()

    rows = slidefree.mil_compare(
        [tmp_path / "blind", planted / "features", tmp_path / "sim"],
        labels=planted / "labels.csv",
        out=tmp_path / "out",
        modalities="he,he,fluorescence",
        epochs=8,
        lr=1e-3,
        folds=3,
    )

    assert [(row["encoder"], row["trained_on"], row["tested_on"], row["slides"]) for row in rows] == [
        ("blind", "he", "he", 47),
        ("uni_v1", "he", "he", 47),
        ("uni_v1", "he", "fluorescence", 48),
        ("uni_v1", "fluorescence", "fluorescence", 48),
    ]
    assert rows[1]["difference"]["auc"] == pytest.approx(rows[1]["auc"] - rows[0]["auc"])
    assert rows[1]["difference"]["auc_interval"][0] > 0 and rows[2]["auc"] > 0.95
    assert len({(row["patient"], row["fold"]) for row in read_csv(tmp_path / "out/predictions.csv")}) == 24
    with browser(tmp_path / "out/report.html") as page:
        assert f"{rows[1]['difference']['auc']:+.3f} (+" in page.inner_text("body")


def test_one_command_goes_from_slides_to_the_table(four_patients, encoder, tmp_path, cli):
    tiny_encoder(seed=1, tile_size=128).save_pretrained(tmp_path / "second")
    slides, models = (four_patients / "he", four_patients / "sim"), ["--model", encoder, "--model", tmp_path / "second"]

    status, output, _ = cli(
        "mil",
        "compare",
        *slides,
        *models,
        "--labels",
        four_patients / "labels.csv",
        "--out",
        tmp_path / "out",
        "--epochs=1",
    )

    table = read_csv(tmp_path / "out/table.csv")
    assert status == 0 and len(table) == 6 == len(output.splitlines()) - 1
    assert [bool(row["auc_difference_low"]) for row in table] == [row["encoder"] == "second" for row in table]


def test_the_control_gets_the_time_of_the_whole_curriculum(tmp_path):
    seconds = {1: 1.0, 2: 0.9, 3: 1.5, 4: 2.0}
    (tmp_path / "log.jsonl").write_text("".join(f'{{"stage": {s}, "seconds": {t}}}\n' for s, t in seconds.items()))

    assert _equal_time_steps(tmp_path, (10, 10, 100, 20)) == 10 + 10 + 150 + 40
