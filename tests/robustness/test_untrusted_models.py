import json
import shutil
from pathlib import Path

import pytest
import torch

import slidefree
from tests.support import he_scene, texture


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def test_pickled_weights_never_run(tmp_path, encoder, stainer):
    jobs = {
        encoder: lambda model: slidefree.embed(he_scene(), model=model, mpp=1),
        stainer: lambda model: slidefree.stain(texture((32, 32)), model=model),
    }
    for source, job in jobs.items():
        folder = shutil.copytree(source, tmp_path / source.name)
        (folder / "model.safetensors").unlink()
        torch.save({"weight": Trap(tmp_path / "ran")}, folder / "pytorch_model.bin")

        with pytest.raises(slidefree.InputError, match="cannot be loaded"):
            job(folder)
    with pytest.raises(slidefree.InputError):
        slidefree.nuclei(he_scene((64, 64)), weights=folder / "pytorch_model.bin", mpp=0.5)

    assert not (tmp_path / "ran").exists()


def test_a_folders_own_code_runs_only_when_allowed(tmp_path, encoder, stainer):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w').close()\nraise SystemError\n"
    folders = [shutil.copytree(source, tmp_path / source.name) for source in (stainer, encoder)]
    for file in [*tmp_path.glob("*/*.py"), folders[1] / "own.py"]:
        file.write_text(trap)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}

    slidefree.stain(texture((32, 32)), model=folders[0])
    slidefree.embed(he_scene(), model=folders[1], mpp=1)
    (folders[1] / "config.json").write_text(json.dumps(own))
    with pytest.raises(slidefree.InputError, match="--trust-remote-code"):
        slidefree.embed(he_scene(), model=folders[1], mpp=1)
    assert not (tmp_path / "ran").exists()

    with pytest.raises(slidefree.InputError):
        slidefree.embed(he_scene(), model=folders[1], mpp=1, trust_remote_code=True)
    assert (tmp_path / "ran").exists()
