"""The manual's snippets, on tiny models and simulated tissue."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import slidefree
from slidefree.cli import app
from slidefree.hub.cards import REPOSITORY
from slidefree.training.recipe import with_changes
from slidefree.training.simpler import recipes as simpler
from slidefree.training.stainer import recipes as stainer
from tests.test_cli import commands

ROOT = Path(__file__).parents[1]


def snippets(path):
    return re.findall(r"```(sh|python)\n(.*?)```", path.read_text("utf-8"), re.DOTALL)


def test_the_guides_the_readme_and_the_cards_run(
    tmp_path, simulated, four_patients, encoder, tiny, tiny_stain, cli, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(simulated, tmp_path / "work"))
    shutil.copytree(four_patients, "slides", dirs_exist_ok=True)
    shutil.copy("slides/labels.csv", ".")
    shutil.copy("volumes/bit/V003.ome.tif", "phase.ome.tif")
    shutil.copy("volumes/fluorescence/V003.ome.tif", "hoechst.ome.tif")
    small = {name: value for name, value in tiny.items() if name != "recipe"} | {"batch_size": 2, "steps": 1}
    for recipes, changes in ((simpler.RECIPES, small), (stainer.RECIPES, tiny_stain)):
        monkeypatch.setitem(recipes, "finetune", with_changes(recipes["finetune"], changes, "the test"))
    monkeypatch.setattr("slidefree.inference.image_features.SHORT_NAMES", {"dinov2": str(encoder)})
    monkeypatch.setattr("slidefree.workflows.publish._upload", lambda *_: None)  # The mock Hub has its own tests.
    monkeypatch.setattr("slidefree.hub.release.CHECK", "")
    scope = {}

    for page in ("docs/guide-sim.md", "docs/guide-bit.md", "README.md"):
        for language, text in snippets(ROOT / page):
            if language == "python":
                exec(text, scope)
                continue
            for words in (
                shlex.split(line, comments=True) for line in text.replace("owkin/phikon-v2", str(encoder)).splitlines()
            ):
                if words[:1] == ["slidefree"]:
                    status, _, errors = cli(*words[1:])
                    assert status == 0, (words, errors)
    folders = {"simpler-vitl16": "encoder", "bit-stainer": "stainer", "simpler-pairs": "tiles", "histobit3d": "stacks"}
    folders |= {"simpler-demo": "encoder", "bit-stainer-demo": "stainer"}
    cards = {path: folders[path.stem] for path in ROOT.glob("model_cards/*.md")} | {
        Path("classifier/README.md"): "classifier"
    }
    for path, folder in cards.items():
        exec(snippets(path)[0][1].replace(REPOSITORY, folder), scope)

    assert len(cards) == 7 and scope["probabilities"].sum().item() == pytest.approx(1)
    assert (scope["rgb"] == slidefree.open_image("stained.ome.tif").volume()).all()
    assert Path("classifier/heatmaps/C001a/tiles.geojson").exists() and Path("check.html").exists()


def test_the_reference_names_every_command_and_every_link_leads_somewhere():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    assert [
        name for name, _ in commands(typer.main.get_command(app)) if f"`{name.replace('_', ' ')}`" not in reference
    ] == []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
            text = (page.parent / (target or page.name)).read_bytes().decode("utf-8", "replace")
            titles = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in re.findall(r"^#+ (.*)", text, re.M)]
            assert not anchor or anchor in titles, (page.name, anchor)
