import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file
from sklearn.metrics.pairwise import cosine_similarity
from transformers import AutoModel

import slidefree
from slidefree import InputError, TrainingError, open_image
from slidefree.data.paired_tiles import PairedTiles
from slidefree.models.simpler import pretraining_simpler
from slidefree.training.checkpoints import checkpoint_record
from slidefree.training.lora import add_lora, merged
from slidefree.training.simpler.objective import SimplerStage
from tests.support import as_options, tiny_encoder

SCRIPTS = Path(__file__).parents[2] / "training_scripts"


def weights(folder):
    return load_file(folder / "model.safetensors") | load_file(folder / "training.safetensors")


def log(folder):
    return [json.loads(line) | {"seconds": None} for line in (folder / "log.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiles, tiny):
    return slidefree.train_simpler(data=tiles, out=tmp_path_factory.mktemp("run"), **tiny)


def test_each_stage_adds_its_loss_and_leaves_a_model_for_bare_automodel(trained):
    terms = {"dino": 1, "domain": 0.1, "contrastive": 1, "reconstruction": 1}
    outputs = []
    for stage in (1, 2, 3, 4):
        line = log(trained)[3 * stage - 1]
        model, report = AutoModel.from_pretrained(trained / f"stages/stage{stage}", output_loading_info=True)
        outputs.append(model(torch.ones(1, 3, 32, 32)).pooler_output)

        assert [name for name in terms if f"train/{name}" in line] == list(terms)[:stage]
        assert line["train/loss"] == pytest.approx(
            sum(w * line.get(f"train/{name}", 0) for name, w in terms.items()), rel=1e-5
        )
        assert type(model).__name__ == "Dinov2Model" and not any(report.values())
        assert 0 <= line["validation/recall_at_1"] <= 1 and (trained / f"validation/stage{stage}-000003.png").is_file()
    assert len(torch.cat(outputs).unique(dim=0)) == 4
    torch.testing.assert_close(weights(trained), weights(trained / "stages/stage4"))


def test_training_aligns_unseen_tissue_and_embed_sees_what_training_saw(tmp_path, tiles, dinov2, simulated, cli):
    slidefree.train_simpler(data=tiles, out=tmp_path, recipe="quick", steps="0,0,40,0", image_size=42, batch_size=12)

    after = json.loads(cli("evaluate", "alignment", "--model", tmp_path, "--data", tiles, "--json")[1])

    assert after["split"] == "validation" and after["recall_at_1"] > 0.5 > 10 / after["pairs"]
    assert after["recall_at_1"] == log(tmp_path)[-1]["validation/recall_at_1"]
    he, sim = (slidefree.embed(simulated / f"slides/{side}/C001a.ome.tif", model=tmp_path) for side in ("he", "sim"))
    nearest = he.coords[cosine_similarity(sim.features, he.features).argmax(1)]
    assert he.tile_extent == 64 and (nearest == sim.coords).all(1).mean() > 0.4


@pytest.mark.parametrize(("stage", "step"), [(1, 2), (2, 0), (3, 1), (4, 2)])
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, tiles, tiny, trained, monkeypatch, stage, step):
    after_step = SimplerStage.after_step

    def interrupted(self, at, figures):
        if (self.stage, at) == (stage, step):
            raise KeyboardInterrupt
        return after_step(self, at, figures)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(SimplerStage, "after_step", interrupted)
        slidefree.train_simpler(data=tiles, out=tmp_path, **tiny)
    slidefree.train_simpler(data=tiles, out=tmp_path, **tiny)

    torch.testing.assert_close(weights(tmp_path), weights(trained), rtol=0, atol=0)
    assert log(tmp_path) == log(trained)


def test_a_process_killed_while_saving_resumes_without_datasets(tmp_path, tiles, tiny, trained):
    code = """
import os, signal, sys
sys.modules.update(dict.fromkeys("datasets diffusers openslide cellpose evaluate zarr imagecodecs".split()))
from slidefree.cli import main
from slidefree.training import checkpoints
def dying(tensors, path, metadata, save=checkpoints.save_file):
    save(tensors, path, metadata)
    if path.stem == "stage2" and '"step": 2' in metadata["slidefree"]:
        os.truncate(path, 999)
        os.kill(os.getpid(), signal.SIGKILL)
checkpoints.save_file = dying
main()
"""
    command = [sys.executable, "-c", code, "train", "simpler", "--data", tiles, "--out", tmp_path, *as_options(tiny)]
    assert subprocess.run(command, capture_output=True).returncode == -9

    slidefree.train_simpler(data=tiles, out=tmp_path, **tiny)

    torch.testing.assert_close(weights(tmp_path), weights(trained), rtol=0, atol=0)


def test_the_four_scripts_in_turn_equal_the_one_command(tmp_path, tiles, tiny, trained, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script", "--data", str(tiles), "--out", str(tmp_path), *as_options(tiny)])
    for script in sorted(SCRIPTS.glob("simpler_stage*.py")):
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(script), run_name="__main__")

    torch.testing.assert_close(weights(tmp_path), weights(trained), rtol=0, atol=0)
    assert [
        load_config_from_file(str(SCRIPTS / f"launch/{name}.yaml")).num_processes for name in ("one_gpu", "four_gpus")
    ] == [1, 4]


RECORD_GRADIENTS = """
import json, os, sys, torch, slidefree
from safetensors.torch import save_file
torch.nn.Dropout.forward = lambda self, x: x
seen, clip = {}, torch.nn.utils.clip_grad_norm_
def recording(parameters, norm):
    parameters = list(parameters)
    seen[str(len(seen))] = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
    return clip(parameters, norm)
torch.nn.utils.clip_grad_norm_ = recording
settings = json.loads(sys.argv[1])
slidefree.train_simpler(**settings)
assert torch.distributed.is_initialized() == ("RANK" in os.environ)
save_file(seen, f"{settings['out']}/gradients{os.environ.get('RANK', '')}")
"""


def test_two_processes_give_the_gradients_of_one(tmp_path, tiles, tiny):
    """Without what each process draws for itself: dropout, pixel noise and the donor of a style."""
    (tmp_path / "job.py").write_text(RECORD_GRADIENTS)
    settings = tiny | {"data": str(tiles), "steps": 2, "accumulation": 2, "drop_path": 0, "noise": 0, "style_window": 0}
    settings |= {"slide_group": 4, "kept_share": 0.5, "patch_weight": 1, "layout_side": 2}
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    two = f"-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {port}".split()
    for launcher, changes in (
        ([], {"batch_size": 8, "gradient_checkpointing": False}),
        (two, {"gradient_checkpointing": True}),
    ):
        job = json.dumps(settings | changes | {"out": str(tmp_path / str(len(launcher))), "peak_lr": 1e-5})
        environment = os.environ | {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [sys.executable, *launcher, tmp_path / "job.py", job],
            env=environment,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stderr

    alone, first, second = (load_file(tmp_path / name) for name in ("0/gradients", "8/gradients0", "8/gradients1"))

    assert len(alone) == 8
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for step, gradient in alone.items():
        assert (first[step] - gradient).norm() < 1e-3 * gradient.norm(), step


def test_every_stage_computes_in_the_chosen_precision(tmp_path, tiles, tiny, monkeypatch):
    seen, stem = [], pretraining_simpler.stem
    monkeypatch.setattr(
        pretraining_simpler, "stem", lambda *x: seen.append(torch.is_autocast_enabled("cpu")) or stem(*x)
    )

    slidefree.train_simpler(data=tiles, out=tmp_path, **tiny | {"steps": 1, "precision": "bf16", "local_crops": 0})

    assert seen == [not torch.cuda.is_available()] * 4


def test_a_run_that_is_out_of_memory_goes_on_to_the_same_weights(tmp_path, tiles, tiny, monkeypatch):
    settings, losses = tiny | {"steps": (3, 0, 0, 0)}, SimplerStage.losses
    roomy = slidefree.train_simpler(data=tiles, out=tmp_path / "roomy", **settings)

    def squeezed(stage, *arguments):
        if stage.networks.centre.any() and not stage.recipe.gradient_checkpointing:  # From the second step on.
            raise torch.OutOfMemoryError
        return losses(stage, *arguments)

    monkeypatch.setattr(SimplerStage, "losses", squeezed)
    tight = slidefree.train_simpler(data=tiles, out=tmp_path / "tight", **settings)

    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (roomy, tight)))
    monkeypatch.setattr(SimplerStage, "losses", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(TrainingError, match="lower --batch-size"):
        slidefree.train_simpler(data=tiles, out=tmp_path / "full", **settings)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, tiles, tiny, monkeypatch):
    losses = iter([0.0, float("nan")])
    monkeypatch.setattr("slidefree.training.simpler.objective.domain_loss", lambda logits: logits.sum() * next(losses))

    with pytest.raises(TrainingError, match=r"stage2, step 2, because domain.* is not finite"):
        slidefree.train_simpler(data=tiles, out=tmp_path, **tiny)

    kept = tmp_path / "checkpoints/stage2.safetensors"
    assert checkpoint_record(kept)["step"] == 1 and all(tensor.isfinite().all() for tensor in load_file(kept).values())


def test_a_collapse_stops_the_run_and_is_not_saved(tmp_path, tiles, tiny):
    dead = tiny_encoder()
    dead.dinov2.layernorm.weight.data.zero_()
    dead.dinov2.layernorm.bias.data.fill_(1)
    dead.save_pretrained(tmp_path / "dead")
    changes = {"init": tmp_path / "dead", "steps": 100, "warmup": 0.03, "peak_lr": 1e-7, "final_lr": 0}

    with pytest.raises(TrainingError, match="collapsed: all tiles get the same embedding"):
        slidefree.train_simpler(data=tiles, out=tmp_path / "run", **tiny | changes)

    assert checkpoint_record(tmp_path / "run/checkpoints/stage1.safetensors")["step"] == 3


def test_another_run_or_a_users_files_are_never_replaced(tmp_path, tiles, tiny, trained):
    (tmp_path / "config.json").write_text("mine")

    for out, changes, message in [
        (trained, {"peak_lr": 0.5}, "differs in peak_lr"),
        (tmp_path, {}, "did not write it"),
        (tmp_path / "a", {"batch_size": 999}, "--batch-size"),
    ]:
        with pytest.raises(InputError, match=message):
            slidefree.train_simpler(data=tiles, out=out, **tiny | changes)


def test_lora_merges_exactly_and_changes_weights_only_by_its_rank(tmp_path, tiles, tiny, encoder):
    model, x = tiny_encoder(), torch.randn(2, 3, 32, 32)
    add_lora(model, 2)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data.normal_(0, 0.1)
    torch.testing.assert_close(merged(model)(x).pooler_output, model(x).pooler_output, atol=1e-5, rtol=0)

    slidefree.train_simpler(data=tiles, out=tmp_path, **tiny, lora_rank=2)

    start, end = (load_file(folder / "model.safetensors") for folder in (encoder, tmp_path))
    assert start.keys() == end.keys()
    for name in start:
        change = end[name] - start[name]
        assert (
            torch.linalg.matrix_rank(change, atol=1e-6) == 2
            if "layer." in name and change.ndim == 2
            else not change.any()
        )


def test_a_trained_model_is_trained_further_with_its_heads(tmp_path, tiles, tiny, trained):
    slidefree.train_simpler(
        data=tiles, out=tmp_path, stages="4", **tiny | {"init": trained, "peak_lr": 1e-9, "final_lr": 0}
    )

    ours, theirs = weights(tmp_path), weights(trained)
    assert all(torch.allclose(ours[name], theirs[name], atol=1e-6) for name in theirs if name != "centre")
    with pytest.raises(InputError, match="a stage after 1 has begun"):
        slidefree.train_simpler(data=tiles, out=tmp_path, **tiny | {"init": trained, "peak_lr": 1e-9, "final_lr": 0})


def test_unpaired_slides_join_the_first_two_stages_only(tmp_path, simulated, tiny, monkeypatch):
    slides = simulated / "slides"
    (tmp_path / "t.csv").write_text(
        f"he,sim\n{slides}/he/C001a.ome.tif,{slides}/sim/C001a.ome.tif\n,{slides}/sim/C002a.ome.tif"
    )
    data = slidefree.dataset_pairs(tmp_path / "t.csv", out=tmp_path / "tiles", tile_size=32, tile_mpp=1, aligned=True)
    seen, batch = {}, SimplerStage.batch

    def watching(self, *place):
        seen[self.stage] = {self.batches.tiles.rows[i]["slide"] for i in self.batches.pool.tolist()}
        return batch(self, *place)

    monkeypatch.setattr(SimplerStage, "batch", watching)
    slidefree.train_simpler(data=data, out=tmp_path / "run", **tiny)

    assert seen[1] == seen[2] == {"C001a", "C002a"} and seen[3] == seen[4] == {"C001a"}


def test_a_shifted_tile_is_that_region_of_the_slide(tmp_path, simulated):
    sim = simulated / "slides/sim/C001a.ome.tif"
    (tmp_path / "t.csv").write_text(f"he,sim\n{simulated}/slides/he/C001a.ome.tif,{sim}")
    tiles = PairedTiles.open(
        slidefree.dataset_pairs(tmp_path / "t.csv", out=tmp_path / "tiles", tile_size=64, aligned=True), "train"
    )

    row = tiles.read(next(i for i, row in enumerate(tiles.rows) if row["x"] == row["y"] == 192), (10, 50))

    np.testing.assert_array_equal(row["sim"], open_image(sim).read(202, 242, 64, 64))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(tmp_path, tiles, tiny, trained, precision):
    if precision == "fp16" and not torch.cuda.is_available():
        pytest.skip("no GPU")

    slidefree.train_simpler(data=tiles, out=tmp_path, **tiny | {"precision": precision})

    ours, exact = ([line["train/loss"] for line in log(folder)] for folder in (tmp_path, trained))
    assert ours != exact and ours == pytest.approx(exact, rel=0.05)
