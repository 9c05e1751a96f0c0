import io
import json
import os
import re
import shutil
import threading
from pathlib import Path

import PIL.Image
import pyarrow.parquet
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load, load_file, save_file

import slidefree
from slidefree.hub.cards import inert
from tests.hub.mock_hub import MockHub
from tests.support import as_options, read_csv, run_python

ROOT = Path(__file__).parents[2]
SCRIPTS = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        assert not end.code, end.code
"""


@pytest.fixture
def hub(tmp_path):
    """`hub.run` runs Python in a process that knows no other Hub."""
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        own = dict.fromkeys(name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy"))
        own |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "dummy"}
        own |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        server.run = lambda code, *arguments: run_python(code, *arguments, **own)
        yield server
        server.shutdown()


def snippet(card):
    return re.search(r"```python\n(.*?)```", card.decode(), re.DOTALL)[1]


def test_both_models_go_round_the_hub(hub, tmp_path, tiles, volumes, tiny, tiny_stain, encoder):
    start = shutil.copytree(encoder, tmp_path / "secret-project")
    (start / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    encoding, staining = tiny | {"data": tiles, "steps": 1}, tiny_stain | {"data": volumes, "steps": 1}
    slidefree.train_simpler(out=tmp_path / "simpler", **encoding | {"init": start})
    slidefree.train_stainer(out=tmp_path / "stainer", **staining)
    (tmp_path / "simpler/patients.csv").write_text("C001a")
    (tmp_path / "list.csv").write_text("folder,name\nsimpler,simpler-vitl16\nstainer,bit-stainer")
    release = [str(ROOT / "hub_upload/release.py"), "org", "--table", str(tmp_path / "list.csv")]

    hub.run(SCRIPTS, json.dumps([release]))

    first = {repo: dict(files) for repo, files in hub.files.items()}
    assert hub.private == {"org/simpler-vitl16": True, "org/bit-stainer": True}
    for files in first.values():
        assert {name for name in files if not name.endswith(".py")} == {
            *("README.md", "curves.png", "config.json", "preprocessor_config.json"),
            *("model.safetensors", "training.safetensors"),
        }
        # A picture counts by its texts, as its compressed pixels spell short names by chance.
        texts = files | {"curves.png": repr(PIL.Image.open(io.BytesIO(files["curves.png"])).text).encode()}
        assert not re.search(rb"secret-project|pytest-|C00\da|V00\d", b"".join(texts.values()))
    card = ModelCard(first["org/simpler-vitl16"]["README.md"].decode()).data
    logged = json.loads((tmp_path / "simpler/log.jsonl").read_text().splitlines()[-1])
    assert card.license == "cc-by-nc-4.0"
    assert {r.metric_type: r.metric_value for r in card.eval_results}["recall_at_1"] == logged["validation/recall_at_1"]

    bare = "import sys\nsys.modules['slidefree'] = None\n" + "".join(snippet(f["README.md"]) for f in first.values())
    assert hub.run(bare + "print(*features.shape, *stain.shape)") == "1 32 8 3 64 64\n"

    (tmp_path / "list.csv").write_text("folder,name\nsimpler-2,simpler-vitl16\nstainer-2,bit-stainer")
    again = [
        [str(ROOT / "training_scripts" / script), *as_options(settings | {"init": repo, "out": tmp_path / out})]
        for script, settings, repo, out in (
            ("simpler_stage3_contrastive.py", encoding, "org/simpler-vitl16", "simpler-2"),
            ("stainer_stage2_translate.py", staining, "org/bit-stainer", "stainer-2"),
        )
    ]
    hub.run(SCRIPTS, json.dumps([*again, release]))

    for repo, out in (("org/simpler-vitl16", "simpler-2"), ("org/bit-stainer", "stainer-2")):
        torch.testing.assert_close(
            load(hub.files[repo]["model.safetensors"]), load_file(tmp_path / out / "model.safetensors")
        )
        assert hub.files[repo]["model.safetensors"] != first[repo]["model.safetensors"]
    card = ModelCard(hub.files["org/simpler-vitl16"]["README.md"].decode()).data
    assert (card.license, card.base_model) == ("cc-by-nc-4.0", "org/simpler-vitl16")


def test_a_dataset_leaves_with_new_ids_and_loads(hub, tmp_path, tiles):
    folder = shutil.copytree(tiles, tmp_path / "tiles")
    hub.files["org/open"], hub.private["org/open"] = {}, False
    hub.files["org/tiles"], hub.private["org/tiles"] = {"default/train-00007.parquet": b"stale"}, True
    code = """
import sys, datasets, huggingface_hub, slidefree
try:
    slidefree.publish(sys.argv[1], repo="org/open")
except slidefree.InputError as error:
    print(error)
slidefree.publish(sys.argv[1], repo="org/tiles")
copy = huggingface_hub.snapshot_download("org/tiles", repo_type="dataset", local_dir=sys.argv[2])
print(datasets.load_dataset(copy, split="train")[0]["slide"])
"""
    refusal, slide = hub.run(code, folder, tmp_path / "copy").splitlines()

    assert "is public, so nothing was sent" in refusal and not hub.files["org/open"]
    assert {row["published"]: row["id"] for row in read_csv(folder / "published-ids.csv")}[slide] == "C002a"
    tables = [pyarrow.parquet.read_table(io.BytesIO(v)) for k, v in hub.files["org/tiles"].items() if "parquet" in k]
    assert len(tables) == 2 and not any("C00" in str(table["slide"]) + str(table["patient"]) for table in tables)
    assert b"C00" not in hub.files["org/tiles"]["README.md"] + hub.files["org/tiles"]["slidefree.json"]
    assert (slidefree.TileDataset(tmp_path / "copy")[3]["sim"] == slidefree.TileDataset(tiles)[3]["sim"]).all()


def test_a_dry_run_lists_and_touches_no_network(tiles, cli, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("It reached for the network."))

    status, _, listing = cli("publish", tiles, "--repo", "org/tiles", "--dry-run")

    assert status == 0 and "default/train-00000.parquet" in listing and not (tiles / "published-ids.csv").exists()
    assert "ORG/NAME" in cli("publish", tiles, "--repo", "tiles", "--dry-run")[2]


def test_broken_weights_are_not_sent(stainer, tmp_path):
    folder = shutil.copytree(stainer, tmp_path / "stainer")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"head.bias": weights["head.bias"] * torch.nan}, folder / "model.safetensors")

    with pytest.raises(slidefree.InputError, match="its weights are not finite"):
        slidefree.publish(folder, repo="org/stainer", dry_run=True)


def test_an_edited_card_outlasts_more_training(tmp_path, tiles, tiny):
    settings = tiny | {"data": tiles, "out": tmp_path, "steps": 1}
    slidefree.train_simpler(stages="1", **settings)
    slidefree.train_simpler(stages="2", **settings)
    assert not (tmp_path / "README.generated.md").exists()
    (tmp_path / "README.md").write_text(mine := (tmp_path / "README.md").read_text().replace("## Use", "## Ours"))

    slidefree.train_simpler(stages="3", **settings)

    assert (tmp_path / "README.md").read_text() == mine and "## Use" in (tmp_path / "README.generated.md").read_text()


def test_a_users_text_stays_text_in_a_card():
    from markdown_it import MarkdownIt

    page = MarkdownIt().enable("table").render(f"|a|\n|-|\n|{inert('<b>*x* | [y](z) _w_ `v`' + chr(10) + '# u')}|")

    assert "<td>&lt;b&gt;*x* | [y](z) _w_ `v` # u</td>" in page
