"""Writes the fixtures of the current format version, once: `python -m tests.stored.make`. They never change after."""

import os
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import slidefree
from slidefree.models import STAINERS, BitStainerImageProcessor, stainer
from slidefree.provenance import FORMAT_VERSION
from slidefree.training.simpler.objective import SimplerStage
from slidefree.training.stainer.stage import StainerStage
from tests import support
from tests.stored.uses import RUNS, outputs


def write(folder, work):
    support.tiny_encoder(hidden_size=16, num_hidden_layers=1, patch_size=8).save_pretrained(folder / "encoder")
    slidefree.SimplerImageProcessor(32).save_pretrained(folder / "encoder")
    support.tiny_deep_stainer(folder / "stainers/compact")
    support.tiny_stainer(widths=(4, 4, 4, 8)).save_pretrained(folder / "stainers/bit")
    for config in (
        stainer.CycleGanConfig(widths=(4, 8), num_hidden_layers=1, initializer_range=0.2),
        stainer.StableConfig(widths=(4, 8), feature_size=4),
        stainer.CycleDiffusionConfig(widths=(4, 4), sampling_steps=2),
    ):
        torch.manual_seed(0)
        STAINERS[type(config)](config).save_pretrained(target := folder / "stainers" / config.model_type.split("_")[0])
        BitStainerImageProcessor().save_pretrained(target)

    for number in range(4):
        support.save_ome(work / f"{number}.ome.tif", support.he_scene((96, 96), seed=number), "YXS", mpp=1)
    slidefree.embed(work, model=folder / "encoder", out=work / "features", tile_size=32, tile_mpp=1)
    shutil.copy(work / "features/0.h5", folder)
    (work / "labels.csv").write_text("slide,label,split\n0,a,train\n1,b,train\n2,a,test\n3,b,test\n")
    with mock.patch("slidefree.analysis.study.AttentionMilConfig", small_classifier):
        slidefree.mil_train(work / "features", labels=work / "labels.csv", out=work / "mil", epochs=1, heatmaps=False)
    (folder / "classifier").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(work / "mil" / name, folder / "classifier")

    support.save_ome(work / "sim.ome.tif", np.uint16(4095 * support.fluorescence_scene((96, 96))), "YX", mpp=1)
    (work / "pairs.csv").write_text("he,sim\n0.ome.tif,sim.ome.tif\n")
    slidefree.dataset_pairs(work / "pairs.csv", out=folder / "pairs", tile_size=32, tile_mpp=1, aligned=True)
    stack = support.save_ome(work / "a.ome.tif", np.uint16(999 * support.texture((2, 32, 32))), "ZYX", mpp=1, z_step=1)
    slidefree.dataset_histobit3d(volumes=stack, he=work / "0.ome.tif", out=folder / "volumes", tile_size=48)

    for (name, settings), stage in zip(RUNS.items(), (SimplerStage, StainerStage), strict=True):
        with (
            chdir(folder),
            mock.patch.object(stage, "after_step", side_effect=[None, KeyboardInterrupt]),
            suppress(KeyboardInterrupt),
        ):
            getattr(slidefree, name)(**settings)
    for clutter in [*folder.rglob("*.py"), *folder.rglob("*.lock"), *folder.rglob("log.jsonl")]:
        clutter.unlink()
    np.savez_compressed(folder / "expected.npz", **outputs(folder))


def small_classifier(**fields):
    return slidefree.AttentionMilConfig(hidden_size=8, attention_size=8, **fields)


if __name__ == "__main__":
    (target := Path(__file__).parent / f"version{FORMAT_VERSION}").mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SLIDEFREE_CACHE"] = f"{scratch}/.cache"
        write(target, Path(scratch))
