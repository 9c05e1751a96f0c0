"""Cellpose's own network class, trainer and mask dynamics, around a SAM encoder of one thin block."""

import types

import numpy as np
import pytest
import torch

import slidefree
from tests.support import save_ome

SPACING = {"mpp": 0.5, "z_step": 1}


@pytest.fixture(scope="module", autouse=True)
def _small_and_offline():
    import cellpose.utils
    import cellpose.vit
    from segment_anything.modeling import ImageEncoderViT

    def small(_):
        encoder = ImageEncoderViT(embed_dim=32, depth=0, out_chans=32)
        return types.SimpleNamespace(image_encoder=encoder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cellpose.vit.sam_model_registry, "vit_l", small)
        patch.setattr(cellpose.utils, "download_url_to_file", lambda *_, **__: pytest.fail("Cellpose's downloader ran"))
        yield


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    from cellpose.vit import CPSAM

    torch.manual_seed(0)
    CPSAM().save_model(path := tmp_path_factory.mktemp("cellpose") / "start")
    return path


def picture(labels):
    return (200 + 2000 * (labels > 0) + np.random.default_rng(0).normal(0, 20, labels.shape)).astype(np.uint16)


@pytest.fixture(scope="module")
def tuned(start, balls):
    rows, rng = ["image,labels,split"], np.random.default_rng(0)
    for number, split in enumerate(["train", "train", "test"]):
        spheres = [
            (0, y + rng.uniform(-2, 2), x + rng.uniform(-2, 2), 4) for y in range(8, 60, 13) for x in range(8, 60, 13)
        ]
        labels = balls(spheres, (1, 136, 136), (1, 0.5, 0.5))[0]
        save_ome(start.with_name(f"{number}.ome.tif"), picture(labels), "YX", mpp=0.5)
        save_ome(start.with_name(f"{number}-labels.ome.tif"), labels, "YX")
        rows.append(f"{number}.ome.tif,{number}-labels.ome.tif,{split}")
    (table := start.with_name("labels.csv")).write_text("\n".join(rows))
    out = start.with_name("tuned")
    return out, slidefree.train_nuclei(data=table, out=out, init=start, epochs=120, lr=5e-3)


def test_fine_tuning_teaches_cellpose_the_users_nuclei(tuned):
    assert tuned[1]["before"][0]["f1"] < 0.1 and tuned[1]["after"][0]["f1"] > 0.9
    assert f"| f1 | {tuned[1]['after'][0]['f1']:.4g} |" in (tuned[0] / "README.md").read_text()


@pytest.mark.parametrize("views", ["xy", "all"])
def test_cellposes_planes_merge_into_3d_nuclei(tuned, balls, views):
    truth = balls([(6, 6, 6, 4), (6, 6, 17, 4)], (13, 24, 48), (1, 0.5, 0.5))

    found = slidefree.nuclei(picture(truth), weights=tuned[0], views=views, **SPACING)

    assert slidefree.evaluate_nuclei(found, truth, **SPACING)["f1"] == 1


def test_the_weights_come_from_the_hub_client_or_the_alternative_is_named(start, simulated, tmp_path, cli, monkeypatch):
    asked = []

    def unreachable(*names):
        asked.append(names)
        raise OSError("offline")

    monkeypatch.setattr("slidefree.inference.cellpose.hf_hub_download", unreachable)
    command = "nuclei", simulated / "truth/he/V001.ome.tif", "--out", tmp_path / "out/n.ome.tif"
    torch.save({"W2": torch.load(start)["W2"]}, tmp_path / "partial")
    torch.save({"W2": types.SimpleNamespace()}, tmp_path / "pickled")

    status, _, errors = cli(*command)

    assert status == 1 and "--segmenter classical" in errors and asked == [("mouseland/cellpose-sam", "cpsam")]
    assert "lacks" in cli(*command, "--weights", tmp_path / "partial")[2]
    assert "cannot be read" in cli(*command, "--weights", tmp_path / "pickled")[2]
    assert not (tmp_path / "out").exists()
