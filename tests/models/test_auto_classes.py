import numpy as np
import pytest
import torch
from transformers import AutoImageProcessor, AutoModel

from slidefree import BitStainerImageProcessor, BitStainerModel, SimplerConfig, SimplerImageProcessor, SimplerModel
from tests.support import he_scene, run_python, texture, tiny_encoder, tiny_stainer

STRANGER = """
import sys
sys.modules["slidefree"] = None
import numpy as np, torch
from transformers import AutoImageProcessor, AutoModel
encoder, stainer, work = sys.argv[1:]
inputs, results = np.load(f"{work}/inputs.npz"), {}
for name, folder, flags, image in [
    ("bare", encoder, {}, "he"),
    ("remote", encoder, {"trust_remote_code": True}, "deep"),
    ("stainer", stainer, {"trust_remote_code": True}, "deep"),
]:
    for lap in (1, 2):
        model, report = AutoModel.from_pretrained(folder, output_loading_info=True, **flags)
        assert not any(report.values()), report
        processor = AutoImageProcessor.from_pretrained(folder, **flags)
        with torch.no_grad():
            output = model(**processor(inputs[image], return_tensors="pt"))
        results[f"{name}{lap}"] = output.images if name == "stainer" else output.pooler_output
        folder = f"{work}/{name}{lap}"
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    print(type(model).__name__, type(processor).__name__)
np.savez(f"{work}/results.npz", **results)
"""


def test_both_models_load_save_and_load_without_slidefree(tmp_path, encoder, stainer):
    he, deep = he_scene((64, 64)), np.uint16(texture((64, 64)) * 40_000)
    np.savez(tmp_path / "inputs.npz", he=he, deep=deep)

    printed = run_python(STRANGER, encoder, stainer, tmp_path, HF_MODULES_CACHE=str(tmp_path / "modules"))

    assert printed.split() == [
        *("Dinov2Model", "BitImageProcessor"),
        *("SimplerModel", "SimplerImageProcessor"),
        *("BitStainerModel", "BitStainerImageProcessor"),
    ]
    with torch.no_grad():
        expected = {
            "bare": tiny_encoder()(**SimplerImageProcessor(32)(he)).pooler_output,
            "remote": tiny_encoder()(**SimplerImageProcessor(32)(deep)).pooler_output,
            "stainer": tiny_stainer()(**BitStainerImageProcessor(background_sigma=6)(deep)).images,
        }
    for name, result in np.load(tmp_path / "results.npz").items():
        np.testing.assert_allclose(result, expected[name[:-1]], atol=1e-5, err_msg=name)


def test_importing_the_models_makes_the_flag_needless(stainer, encoder):
    assert type(AutoModel.from_pretrained(stainer)) is BitStainerModel
    assert type(AutoImageProcessor.from_pretrained(stainer)) is BitStainerImageProcessor
    assert type(AutoModel.from_pretrained(encoder)).__name__ == "Dinov2Model"


def test_simpler_is_a_vit_l16_by_default():
    with torch.device("meta"):
        model = SimplerModel(SimplerConfig())

    # timm's vit_large_patch16_224 without a head, plus 48 LayerScales and the mask token.
    assert model.num_parameters() == 303_301_632 + 49 * 1024


def test_simpler_refuses_to_drop_edges():
    with pytest.raises(ValueError, match="multiple of 16"):
        tiny_encoder()(torch.zeros(1, 3, 40, 32))
