import inspect
import json
from dataclasses import replace

import numpy as np
import pytest
import typer

import slidefree
from slidefree.cli import app
from slidefree.data.simulator.cohorts import PRESETS
from tests.support import run_python, save_ome


def test_help_loads_no_heavy_library():
    code = """
import sys
from slidefree.cli import main
try:
    main(["--help"])
except SystemExit:
    print([name for name in ("torch", "numpy", "transformers") if name in sys.modules])
"""
    assert run_python(code).endswith("[]\n")


def commands(group, path=()):
    for name, command in group.commands.items():
        yield from (
            commands(command, (*path, name)) if hasattr(command, "commands") else [("_".join((*path, name)), command)]
        )


@pytest.mark.parametrize(("name", "command"), list(commands(typer.main.get_command(app))))
def test_every_command_has_a_python_twin_with_its_options_and_defaults(name, command):
    twin = inspect.signature(getattr(slidefree, name)).parameters

    for option in command.params:
        if option.name != "as_json":
            assert option.required or twin[option.name].default == option.default, option.name
            assert option.name in twin


def test_inspect_prints_one_json_object(tmp_path, cli):
    path = save_ome(tmp_path / "a.ome.tif", np.zeros((5, 20, 30), np.uint16), "ZYX", mpp=0.25)

    status, output, _ = cli("inspect", path, "--json")

    expected = {"axes": "ZYX", "shape": [5, 20, 30], "dtype": "uint16", "mpp": 0.25, "z_step": None}
    assert status == 0 and json.loads(output).items() >= expected.items()


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg", "a.svs", "a.ndpi", "a.czi", "a.nd2", "a.txt"])
@pytest.mark.parametrize("content", [b"", b"not an image" * 20])
def test_a_bad_file_gets_one_message(tmp_path, cli, name, content):
    (tmp_path / name).write_bytes(content)

    status, output, errors = cli("inspect", tmp_path / name)

    assert (status, output) == (1, "") and errors.startswith(f"Error: {tmp_path / name}: ")


def test_both_models_run_in_a_minimal_environment(tmp_path, encoder, stainer):
    code = """
import sys
absent = "datasets diffusers openslide cellpose evaluate zarr imagecodecs openvino simplejpeg"
sys.modules.update(dict.fromkeys(absent.split()))
import numpy as np, tifffile, slidefree
encoder, stainer, folder = sys.argv[1:]
tifffile.imwrite(f"{folder}/in.tif", np.random.default_rng(0).integers(0, 999, (2, 70, 70), dtype=np.uint16))
out = slidefree.stain(f"{folder}/in.tif", model=stainer, out=f"{folder}/out.ome.tif")
print(slidefree.embed(out, model=encoder, mpp=0.5, z=0, min_tissue=0).features.shape)
"""
    assert run_python(code, encoder, stainer, tmp_path) == "(1, 32)\n"


def test_the_demo_runs_offline_with_its_own_small_models(tmp_path, cli, browser, monkeypatch):
    monkeypatch.setitem(PRESETS, "small", replace(PRESETS["tiny"], patients=4))
    with monkeypatch.context() as patch:
        patch.setattr("socket.socket.connect", lambda *_: pytest.fail("It reached for the network."))
        assert cli("demo", "--out", tmp_path)[0] == 0

    assert sum(file.stat().st_size for file in tmp_path.glob("models/*/*")) < 12e6
    with browser(tmp_path / "index.html") as page:
        assert page.locator("img").count() == 8 and "simulated" in page.inner_text("body")
        assert all((tmp_path / link.get_attribute("href")).exists() for link in page.locator("a").all())
