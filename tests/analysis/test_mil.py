import json
import shutil

import numpy as np
import pytest
import scipy.special
import shapely
import torch
from sklearn.metrics import roc_auc_score

import slidefree
from slidefree import AttentionMilConfig, AttentionMilModel, InputError
from slidefree.analysis.mil import sample_tiles
from tests.support import read_csv, run_python, save_bag, tiny_encoder

FAST = {"epochs": 4, "lr": 1e-3, "folds": 2}


@pytest.fixture(scope="module")
def trained(planted, tmp_path_factory):
    out = tmp_path_factory.mktemp("classifier")
    slidefree.mil_train(planted / "features", labels=planted / "labels.csv", out=out, **FAST | {"epochs": 8})
    return out


def test_the_model_is_the_published_formula_and_ignores_padding():
    torch.manual_seed(0)
    config = AttentionMilConfig(feature_size=6, hidden_size=5, attention_size=4, num_labels=3)
    model, bag = AttentionMilModel(config).eval().requires_grad_(False), torch.randn(1, 7, 6)
    for parameter in model.parameters():
        parameter.normal_()
    w = {name.removeprefix("members.0."): value.numpy() for name, value in model.state_dict().items()}
    hidden = np.maximum(bag[0].numpy() @ w["project.weight"].T + w["project.bias"], 0)
    v, u = np.split(hidden @ w["gates.weight"].T + w["gates.bias"], 2, axis=1)
    attention = scipy.special.softmax((np.tanh(v) * scipy.special.expit(u)) @ w["score.weight"][0])

    output = model(torch.cat([bag, torch.ones(1, 2, 6)], 1), mask=torch.arange(9)[None] < 7)

    expected = attention @ hidden @ w["classifier.weight"].T + w["classifier.bias"]
    np.testing.assert_allclose(output.logits[0], expected, rtol=1e-4)
    np.testing.assert_allclose(output.attention[0], [*attention, 0, 0], atol=1e-6)
    np.testing.assert_allclose(output.evidence[0, :2], model(bag[:, :2]).evidence[0], atol=1e-5)  # One scale.
    with pytest.raises(ValueError, match="no tiles"):
        model(bag, mask=torch.zeros(1, 7))


def test_sampled_tiles_sum_to_the_whole_bag_and_hold_the_best_known():
    rng = np.random.default_rng(0)
    known, values = rng.normal(size=500), rng.random(500)

    draws = [sample_tiles(known, 40, rng) for _ in range(2000)]

    assert np.mean([values[chosen] @ np.exp(logs) for chosen, logs in draws]) == pytest.approx(values.sum(), rel=0.01)
    assert all(set(np.argsort(-known)[:10]) <= set(chosen) and len(set(chosen)) == 40 for chosen, _ in draws)


def test_three_planted_classes_are_learnt_and_their_tiles_found(trained):
    metrics, rows = json.loads((trained / "metrics.json").read_text()), read_csv(trained / "predictions.csv")
    maps = {row["slide"]: json.loads((trained / f"heatmaps/{row['slide']}/tiles.geojson").read_text()) for row in rows}

    assert metrics["auc"] > 0.97 and metrics["classes"] == ["benign", "high", "low"]
    assert metrics["accuracy"] == np.mean([row["label"] == row["predicted"] for row in rows]) and len(rows) == 48
    evidence = [tile["properties"]["measurements"]["evidence high"] for m in maps.values() for tile in m["features"]]
    assert roc_auc_score([row["label"] == "high" and i < 3 for row in rows for i in range(40)], evidence) > 0.97
    square = shapely.geometry.shape(maps["s00"]["features"][10]["geometry"])
    assert square.is_valid and square.equals(shapely.box(1024, 512, 1536, 1024))


def test_the_classifier_loads_without_slidefree_and_predicts_the_same(trained, planted, tmp_path):
    code = """
import sys, h5py, torch
sys.modules["slidefree"] = None
from transformers import AutoModel
model = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
print(model(torch.tensor(h5py.File(sys.argv[2])["features"][:]).float()[None]).logits.softmax(-1)[0, 1].item())
"""
    file = planted / "features/s04.h5"

    (row,) = slidefree.mil_predict(file, model=trained, out=tmp_path / "out")

    assert row["predicted"] == "high"
    assert float(run_python(code, trained, file, HF_MODULES_CACHE=str(tmp_path))) == pytest.approx(row["p_high"])


def test_features_that_only_tell_the_patient_score_at_chance(tmp_path):
    rng, sheets = np.random.default_rng(0), {"grouped": ["slide,label,Patient ID"], "leaky": ["slide,label,note"]}
    for slide, identity in enumerate(rng.normal(size=(60, 64)).repeat(3, 0)):
        save_bag(tmp_path / f"features/{slide}.h5", identity + 0.1 * rng.normal(size=(4, 64)))
        for rows in sheets.values():
            rows.append(f"{slide},{slide // 3 % 2},{slide // 3}")
    scores = {}
    for name, rows in sheets.items():
        (labels := tmp_path / f"{name}.csv").write_text("\n".join(rows))
        scores[name] = slidefree.mil_train(
            tmp_path / "features", labels=labels, out=tmp_path / name, heatmaps=False, **FAST
        )

    assert scores["grouped"]["auc_interval"][0] < 0.5 < scores["grouped"]["auc_interval"][1]
    assert scores["leaky"]["auc"] > 0.8  # So a leak would have shown.


def test_the_sheets_own_split_is_kept_and_sampled_bags_still_learn(planted, tmp_path):
    header, *rows = (planted / "labels.csv").read_text().splitlines()
    splits = ["train"] * 30 + ["val"] * 6 + ["Test"] * 12
    (tmp_path / "labels.csv").write_text("\n".join(map("{},{}".format, [header, *rows], ["split", *splits])))

    metrics = slidefree.mil_train(
        planted / "features",
        labels=tmp_path / "labels.csv",
        out=tmp_path / "out",
        max_tiles=12,
        heatmaps=False,
        lr=5e-4,
    )

    assert [row["slide"] for row in read_csv(tmp_path / "out/predictions.csv")] == [f"s{i}" for i in range(36, 48)]
    assert metrics["auc"] > 0.97


def test_every_slide_is_accounted_for_and_names_stay_text(planted, tmp_path, cli, browser):
    features = shutil.copytree(planted / "features", tmp_path / "job/20x_256px_0px_overlap/features_uni_v1")
    (features / "s00.h5").rename(features / "<b>=1+1.h5")
    (features / "s01.h5").rename(features / "=1+1.h5")
    (features / "s02.h5").write_bytes(b"cut short")
    (features / "._s02.h5").write_bytes(b"clutter")
    save_bag(features / "s03.h5", np.zeros((0, 16)))
    save_bag(features / "s04.h5", np.full((3, 16), np.nan))
    text = (planted / "labels.csv").read_text().replace("s00", "<b>=1+1").replace("s01", "=1+1").replace("s05", "lost")
    (tmp_path / "labels.csv").write_text(text.replace("low", "$<i>low$").replace("high", "@high"))

    out = tmp_path / "out"
    status, _, errors = cli(
        "mil", "train", tmp_path / "job", "--labels", tmp_path / "labels.csv", "--out", out, "--epochs=1"
    )

    statuses = {row["slide"]: row["status"] for row in read_csv(out / "slides.csv")}
    assert status == 1 and "2 of 48 inputs failed" in errors and len(statuses) == 48
    named = ["<b>=1+1", "'=1+1", "s02", "s03", "s04", "s05"]
    assert [statuses[name] for name in named] == ["used", "used", "failed", "empty", "failed", "unlabelled"]
    assert {row["label"] for row in read_csv(out / "predictions.csv")} == {"benign", "$<i>low$", "'@high"}
    with browser(out / "report.html") as page:
        assert page.locator("b, i").count() == 0 and "line 7 of the sheet matches no slide" in page.inner_text("body")
        section = page.locator("details", has_text="<b>=1+1: ")
        shown = section.locator("img").first.is_visible()
        section.locator("summary").click()
        assert section.locator("img").first.is_visible() != shown


def test_other_features_are_refused(trained, planted, tmp_path):
    other = save_bag(tmp_path / "other/x.h5", np.ones((3, 16)), encoder="conch_v1")

    with pytest.raises(InputError, match=r"x\.h5: holds 16 features of conch_v1.*trained on 16 features of uni_v1"):
        slidefree.mil_predict(other, model=trained, out=tmp_path / "out")
    with pytest.raises(InputError, match=r"x\.h5: holds 16 features of conch_v1"):
        slidefree.mil_train([planted / "features", other], labels=planted / "labels.csv", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_slides_are_predicted_as_their_features_are(four_patients, embedded, encoder, tmp_path):
    model, slide = tmp_path / "model", four_patients / "sim/C001a.ome.tif"
    slidefree.mil_train(embedded / "sim", labels=four_patients / "labels.csv", out=model, heatmaps=False, **FAST)
    renamed = shutil.copytree(encoder, tmp_path / "renamed")

    direct = slidefree.mil_predict(slide, model=model, encoder=renamed, out=tmp_path / "a")

    assert direct == slidefree.mil_predict(embedded / "sim/C001a.h5", model=model, out=tmp_path / "b")
    with pytest.raises(InputError, match="is not the encoder of"):
        slidefree.mil_predict(slide, model=model, encoder=tiny_encoder(seed=1), out=tmp_path / "c")
    with pytest.raises(InputError, match="Give its folder with --encoder"):
        slidefree.mil_predict(slide, model=model, out=tmp_path / "c")
