"""What each format version wrote still opens, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import slidefree
from slidefree.provenance import FORMAT_VERSION
from tests.stored.uses import RUNS, outputs

VERSIONS = [Path(__file__).parent / f"version{number}" for number in range(1, FORMAT_VERSION + 1)]


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_models_features_and_datasets_give_the_same_results(folder):
    found = outputs(folder)

    with np.load(folder / "expected.npz") as expected:
        assert set(expected) == set(found)
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, atol=1 if "stain" in name else 1e-4, err_msg=name)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("command", RUNS)
def test_a_checkpoint_resumes_at_its_step(tmp_path, folder, command, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))

    run = getattr(slidefree, command)(**RUNS[command])

    assert [json.loads(line)["step"] for line in (run / "log.jsonl").read_text().splitlines()] == [2]


def test_a_checkpoint_with_an_older_transformers_names_resumes_to_the_same_weights(tmp_path, monkeypatch):
    old = {
        "q_proj": "attention.query",
        "k_proj": "attention.key",
        "v_proj": "attention.value",
        "o_proj": "output.dense",
    }
    weights = []
    for names in ({}, old):
        monkeypatch.chdir(shutil.copytree(VERSIONS[0], tmp_path / str(len(names))))
        tensors = load_file(file := Path("simpler-run/checkpoints/stage3.safetensors"))
        renamed = {
            ".".join(names.get(part, part) for part in key.split(".")): value.clone() for key, value in tensors.items()
        }
        with safe_open(file, "pt") as stored:
            metadata = stored.metadata()
        assert (renamed.keys() == tensors.keys()) == (not names)
        save_file(renamed, file, metadata)

        weights.append(load_file(slidefree.train_simpler(**RUNS["train_simpler"]) / "model.safetensors"))

    assert all(weights[0][key].equal(weights[1][key]) for key in weights[0])
