import json

import numpy as np
import pytest
from sklearn.neighbors import KNeighborsClassifier

import slidefree
from tests.support import read_csv


@pytest.fixture(scope="module")
def ablation(four_patients, tiles, tiny, tmp_path_factory):
    out, slides = tmp_path_factory.mktemp("ablation"), four_patients / "sim"
    slidefree.ablate_simpler(slides, data=tiles, labels=four_patients / "labels.csv", out=out, **tiny | {"steps": 2})
    return out


def test_one_command_makes_the_table_with_its_controls(ablation):
    table = read_csv(ablation / "table.csv")

    assert table[5]["encoder"] == "With reconstruction"
    assert [bool(row["auc_difference"]) for row in table] == [False] + [True] * 6
    for control in ("slide-free-dino", "joint-dino"):
        log = [json.loads(line) for line in (ablation / "runs" / control / "log.jsonl").read_text().splitlines()]
        assert len(log) >= 8 and {line["stage"] for line in log} == {1}


def test_umap_draws_each_stage_and_keeps_separate_modalities_apart(ablation, tiles, tmp_path, browser, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # Compiling UMAP takes a minute.

    rows = slidefree.umap(models=[ablation / "runs/curriculum"], data=tiles, out=tmp_path, pairs=6)

    points = [row for row in read_csv(tmp_path / "points.csv") if row["model"] == "1. stage1"]
    places, sides = np.float32([[row["umap_1"], row["umap_2"]] for row in points]), [row["modality"] for row in points]
    assert [row["model"] for row in rows] == [f"{stage}. stage{stage}" for stage in (1, 2, 3, 4)]
    assert rows[0]["domain_accuracy"] > 0.9 and KNeighborsClassifier().fit(places, sides).score(places, sides) > 0.9
    with browser(tmp_path / "report.html") as page:
        assert page.locator("img").count() == 4
