import json
import runpy
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file

import slidefree
from slidefree.data.stain_tiles import StainTiles
from slidefree.training.recipe import load_recipe
from slidefree.training.stainer.domains import has_dark_background
from slidefree.training.stainer.recipes import METHODS, RECIPES
from slidefree.training.stainer.setup import Setup
from slidefree.training.stainer.stage import StainerStage
from slidefree.workflows.stain_scores import Judge
from tests.support import as_options, fluorescence_scene, he_scene, launch_two, read_csv, run_python, save_ome, texture

SCRIPTS = Path(__file__).parents[2] / "training_scripts"


def state(folder):
    return load_file(folder / "checkpoints/translate.safetensors") | load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, volumes, tiny_stain):
    return slidefree.train_stainer(data=volumes, out=tmp_path_factory.mktemp("stainer"), recipe="quick", **tiny_stain)


def test_training_sees_what_stain_will_see(volumes, simulated, tiny_stain):
    setup = Setup(volumes, load_recipe("paper", RECIPES, tiny_stain))
    raw = slidefree.open_image(simulated / "volumes/bit/V001.ome.tif").volume()[..., 0]

    seen = setup.crops.phase.views[0].volume()[..., 0]

    np.testing.assert_allclose(seen, setup.processor(raw).pixel_values[:, 0], atol=1e-3)


def test_the_folder_carries_its_preprocessing_and_prototype_without_slidefree(trained, tmp_path):
    code = """
import sys, numpy as np
sys.modules["slidefree"] = None
from transformers import AutoModel, AutoImageProcessor
model, processor = (a.from_pretrained(sys.argv[1], trust_remote_code=True) for a in (AutoModel, AutoImageProcessor))
assert model.config.mpp == 0.5 and model.fusion_weight == 0.5 and model.style_prototype.std() > 0
np.save(sys.argv[2], model(**processor(np.load(sys.argv[2]))).images[0].permute(1, 2, 0).detach())
"""
    np.save(tmp_path / "x.npy", plane := 999 * texture((32, 32)))

    run_python(code, trained, tmp_path / "x.npy", HF_MODULES_CACHE=str(tmp_path))

    ours = slidefree.stain(plane, model=trained, mpp=0.5, precision="fp32")
    assert np.abs(255 * np.load(tmp_path / "x.npy") - ours).max() < 0.6
    assert (trained / "validation/translate-000003.png").exists()


@pytest.mark.parametrize(
    ("recipe", "stage", "step"),
    [("quick", "pretrain", 1), ("quick", "translate", 0), ("quick", "translate", 2), ("cyclegan", "translate", 2)],
)
def test_an_interrupted_run_resumes_to_the_same_state(
    tmp_path, volumes, tiny_stain, trained, monkeypatch, recipe, stage, step
):
    settings, batch = tiny_stain | {"data": volumes, "recipe": recipe}, StainerStage.batch
    whole = trained if recipe == "quick" else slidefree.train_stainer(out=tmp_path / "whole", **settings)

    def interrupted(self, index, *place):
        if (self.name, index) == (stage, step):
            raise KeyboardInterrupt
        return batch(self, index, *place)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(StainerStage, "batch", interrupted)
        slidefree.train_stainer(out=tmp_path / "run", **settings)
    slidefree.train_stainer(out=tmp_path / "run", **settings)

    torch.testing.assert_close(state(tmp_path / "run"), state(whole), rtol=0, atol=0)
    assert state(whole)[f"state/memories.b.{'fake' if recipe == 'quick' else 'pool'}.items"].any()


def test_the_two_scripts_equal_the_one_command(tmp_path, volumes, tiny_stain, trained, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["script", *as_options(tiny_stain | {"data": volumes, "out": tmp_path, "recipe": "quick"})]
    )
    for script in sorted(SCRIPTS.glob("stainer_stage*.py")):
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(script), run_name="__main__")

    torch.testing.assert_close(state(tmp_path), state(trained), rtol=0, atol=0)


def test_two_processes_stay_equal(tmp_path, volumes, tiny_stain):
    (tmp_path / "job.py").write_text("""
import json, os, sys, slidefree
from safetensors.torch import save_file
from slidefree.training.stainer.translation import Translation
after_step, settings = Translation.after_step, json.loads(sys.argv[1])
def saving(self, *arguments):
    own = {name: value.contiguous() for name, value in self.state.state_dict().items() if not name.startswith("best")}
    save_file(own, f"{settings['out']}/rank{os.environ['RANK']}")
    return after_step(self, *arguments)
Translation.after_step = saving
slidefree.train_stainer(**settings)
""")
    job = tiny_stain | {
        "data": str(volumes),
        "out": str(tmp_path / "out"),
        "accumulation": 2,
        "gradient_checkpointing": True,
    }

    launch_two(tmp_path / "job.py", json.dumps(job))

    torch.testing.assert_close(*(load_file(tmp_path / f"out/rank{rank}") for rank in (0, 1)), rtol=0, atol=0)


def test_the_best_validation_is_kept(tmp_path, volumes, tiny_stain, monkeypatch):
    dice, seen = iter([0.2, 0.7, 0.4]), []

    def judge(self, stainer):
        seen.append(stainer.routes.model.head.weight.clone())
        return {"dice": next(dice)}, self.real

    monkeypatch.setattr(Judge, "__call__", judge)

    slidefree.train_stainer(data=volumes, out=tmp_path, validate_every=1, **tiny_stain)

    assert [torch.equal(load_file(tmp_path / "model.safetensors")["head.weight"], each) for each in seen] == [
        False,
        True,
        False,
    ]
    assert json.loads((tmp_path / "slidefree.json").read_text())["results"]["validation"]["dice"] == 0.7


def test_a_trained_stainer_trains_further_from_all_its_networks(tmp_path, volumes, tiny_stain, trained):
    still = {"lr": 1e-12, "discriminator_lr": 1e-12, "steps": 1}

    slidefree.train_stainer(data=volumes, out=tmp_path, init=trained, **tiny_stain | still)

    for file, key in (
        ("model", "head.weight"),
        ("training", "reverse.head.weight"),
        ("training", "discriminator_b.head.0.weight"),
    ):
        torch.testing.assert_close(*(load_file(folder / f"{file}.safetensors")[key] for folder in (tmp_path, trained)))
    with pytest.raises(slidefree.InputError, match="is a bit_stainer, not a cyclegan_stainer"):
        slidefree.train_stainer(data=volumes, out=tmp_path / "other", init=trained, recipe="cyclegan", **tiny_stain)


def test_only_a_dark_background_is_left_unflattened(tmp_path, volumes):
    glow = save_ome(tmp_path / "glow.ome.tif", fluorescence_scene((200, 200)).astype("f4"), "YX", mpp=0.5)
    he = save_ome(tmp_path / "he.ome.tif", he_scene((200, 200)), "YXS", mpp=0.5)
    glowing = slidefree.dataset_histobit3d(volumes=glow, he=he, out=tmp_path / "tiles")

    assert [has_dark_background(StainTiles(folder, "train"), None) for folder in (glowing, volumes)] == [True, False]


def test_the_table_of_six_from_the_authors_layout(tmp_path, tiny_stain, encoder, cli, browser, monkeypatch):
    def save(name, pixels):
        (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels).save(path)

    for seed, split in enumerate(("train", "test")):
        for z, p in np.ndindex(2, 2):
            x = np.uint8(255 * texture((32, 32), seed=4 * seed + 2 * z + p))
            save(f"BIT/{split}A/{split}_img={z}_P={p + 1}.png", np.dstack([x, 255 - x, x]))
            save(f"Fluorescence/{split}A/{split}_img={z}_P={p + 1}.png", x)
            save(f"FFPE_HE/{split}B/{split}_tile{z}{p}.png", he_scene((32, 32), seed=z + p))
        grid = "# Original size: width=60, height=32\na_P=1.tif,0,0,32,32\na_P=2.tif,28,0,32,32"
        (tmp_path / f"source/BIT/{split}A/{split}_patches_stitch_metadata.txt").write_text(grid)
    data = slidefree.dataset_histobit3d(tmp_path / "source", out=tmp_path / "data", mpp=0.5)

    def unreachable(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", unreachable)
    monkeypatch.setattr("slidefree.inference.cellpose.hf_hub_download", unreachable)
    monkeypatch.setattr("slidefree.inference.image_features.SHORT_NAMES", {"dinov2": str(encoder)})

    status, _, errors = cli(
        "ablate", "stainer", *as_options(tiny_stain | {"data": data, "out": tmp_path / "out", "tiles": 4})
    )

    assert status == 0, errors
    table, seconds = (
        read_csv(tmp_path / "out/table.csv"),
        json.loads((tmp_path / "out/runs/step-seconds.json").read_text()),
    )
    assert [row["method"] for row in table] == list(METHODS) and "fid" not in table[0]
    for row in table:
        assert (row["features"], row["segmenter"]) == (encoder.name, "classical") and float(row["true_mean_volume_um3"])
        planned = int(row["steps"]) * sum(seconds[row["method"]])
        assert (
            planned == pytest.approx(3 * sum(seconds["full"]), abs=0.51 * sum(seconds[row["method"]]) + 1e-9)
            or row["steps"] == "1"
        )
        stain = slidefree.stain(999 * texture((2, 37, 45)), model=tmp_path / "out/runs" / row["method"], mpp=0.5)
        assert stain.shape == (2, 37, 45, 3)
    assert json.loads((tmp_path / "out/runs/full/preprocessor_config.json").read_text())["per_slice"]
    with browser(tmp_path / "out/report.html") as page:
        assert "not FID and KID" in page.inner_text("body")
