import importlib.util
import os
import shutil
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import pytest
from huggingface_hub import constants
from transformers import dynamic_module_utils

import slidefree
from tests import support

SHARED = Path(__file__).parents[2] / "shared"
# The Hub's client overflows on a timeout of more than 24 days, which is how some environments say "none".
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(constants.HF_HUB_ETAG_TIMEOUT)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["SLIDEFREE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path_factory.mktemp("modules"))  # A process imports from only one.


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
    return slidefree.simulate(out=tmp_path_factory.mktemp("simulated"), preset="tiny")


@pytest.fixture(scope="session")
def browser():
    """Opens a file in headless Chromium. Fails the test on a script error or a request for anything else."""
    from playwright.sync_api import sync_playwright

    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        quiet = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]  # The browser itself reaches no host.
        context = playwright.chromium.launch(executable_path=program, args=quiet).new_context(offline=True)

        @contextmanager
        def visit(path):
            page, faults = context.new_page(), []
            page.on("pageerror", faults.append)
            page.on("request", lambda r: r.url.startswith(("data:", path.as_uri())) or faults.append(r.url))
            page.goto(path.as_uri())
            assert page.evaluate("[...document.images].every(image => image.complete && image.naturalWidth)")
            yield page
            assert not faults

        yield visit


@pytest.fixture(scope="session")
def four_patients(tmp_path_factory, simulated):
    """The tiny cohort's two patients twice over, which is enough for two folds."""
    folder = tmp_path_factory.mktemp("patients")
    for side, copy, (name, _) in product(("he", "sim"), "ab", labels := [("C001", "benign"), ("C002", "tumour")]):
        (folder / side).mkdir(exist_ok=True)
        shutil.copy(simulated / f"slides/{side}/{name}a.ome.tif", folder / f"{side}/{name}{copy}.ome.tif")
    (folder / "labels.csv").write_text("slide,label\n" + "".join(f"{n}{c},{v}\n" for c in "ab" for n, v in labels))
    return folder


@pytest.fixture(scope="session")
def tiles(tmp_path_factory, simulated):
    """Pairs from one simulated slide for training and from another for validation."""
    folder, slides = tmp_path_factory.mktemp("tiles"), simulated / "slides"
    rows = [
        f"{slides}/he/{name}.ome.tif,{slides}/sim/{name}.ome.tif,{split}"
        for name, split in (("C002a", "train"), ("C001a", "val"))
    ]
    (folder / "pairs.csv").write_text("\n".join(["he,sim,split", *rows]))
    return slidefree.dataset_pairs(folder / "pairs.csv", out=folder / "out", tile_size=32, tile_mpp=1, aligned=True)


@pytest.fixture(scope="session")
def tiny(encoder):
    """Changes that make any recipe take a second."""
    sizes = {
        "image_size": 32,
        "local_size": 16,
        "local_crops": 2,
        "head_size": 16,
        "num_prototypes": 32,
        "decoder_width": 16,
    }
    loop = {"steps": 3, "batch_size": 4, "checkpoint_every": 1, "log_every": 1, "precision": "fp32"}
    return {"recipe": "paper", "init": str(encoder), "peak_lr": 1e-3, "teacher_momentum": 0.8, **sizes, **loop}


@pytest.fixture(scope="session")
def volumes(tmp_path_factory, simulated):
    """Small overlapping tiles, with the true nuclei in place of fluorescence."""
    parts = {
        "volumes": "volumes/bit",
        "he": "volumes/he",
        "fluorescence": "truth/nuclei",
        "splits": "volumes/splits.csv",
    }
    given = {name: simulated / part for name, part in parts.items()}
    return slidefree.dataset_histobit3d(out=tmp_path_factory.mktemp("volumes"), tile_size=40, **given)


@pytest.fixture(scope="session")
def tiny_stain():
    sizes = {"width": 3, "layers": 1, "tile_size": 32, "mask_size": 8, "sampling_steps": 2, "validation_tiles": 4}
    loop = {"steps": 3, "batch_size": 2, "checkpoint_every": 1, "log_every": 1, "precision": "fp32"}
    return sizes | loop | {"validation_features": "none", "phantoms": 0, "guidance_share": 0}
