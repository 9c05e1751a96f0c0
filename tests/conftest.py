import importlib.util
import os
from pathlib import Path

import pytest

from tests import support

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["SLIDEFREE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data():
    if not (SHARED / "data").is_dir():
        pytest.skip("the real images in ../shared/data are not here")
    return SHARED / "data"


def _baseline(name):
    path = SHARED / "baselines" / f"{name}.py"
    if not path.is_file():
        pytest.skip(f"the oracle ../shared/baselines/{name}.py is not here")
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def plain_stainer():
    return _baseline("plain_stainer")


@pytest.fixture(scope="session")
def plain_embed():
    return _baseline("plain_embed")


@pytest.fixture(scope="session")
def dinov2():
    from transformers import AutoModel

    try:
        AutoModel.from_pretrained("facebook/dinov2-small")
    except OSError:
        pytest.skip("facebook/dinov2-small cannot be downloaded")
    return "facebook/dinov2-small"


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from slidefree import SimplerImageProcessor

    folder = tmp_path_factory.mktemp("encoder")
    support.tiny_encoder().save_pretrained(folder)
    SimplerImageProcessor(size=32).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def stainer(tmp_path_factory):
    from slidefree import BitStainerImageProcessor

    folder = tmp_path_factory.mktemp("stainer")
    support.tiny_stainer().save_pretrained(folder)
    BitStainerImageProcessor(background_sigma=6).save_pretrained(folder)
    return folder


@pytest.fixture
def cli(capsys):
    """Run the command line. An exception other than an exit, which would be a traceback, fails the test."""
    from slidefree.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        return exit_.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def simulated(tmp_path_factory):
    import slidefree

    return slidefree.simulate(out=tmp_path_factory.mktemp("simulated"), preset="tiny")
