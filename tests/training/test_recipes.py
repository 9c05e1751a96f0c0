import pytest

from slidefree import InputError
from slidefree.training.recipe import load_recipe
from slidefree.training.simpler.recipes import RECIPES


@pytest.mark.parametrize(
    "content",
    [
        b"base: quick\npeak_lr: 2e-4\nsteps: [1, 2, 3, 4]\nshift_tiles: false\n",
        b"\xef\xbb\xbf# mine\r\nbase: quick\r\nPeak-LR: '0.0002'\r\nsteps: 1,2,3,4\r\nshift_tiles: No\r\n",
        '{"base": "quick", "peak_lr": 0.0002, "steps": [1, 2, 3, 4], "shift_tiles": false}'.encode("utf-16"),
    ],
)
def test_a_file_changes_its_base_and_options_change_the_file(tmp_path, content):
    (tmp_path / "r.yaml").write_bytes(content)

    recipe = load_recipe(tmp_path / "r.yaml", RECIPES, {"batch-size": "5"})

    assert (recipe.peak_lr[3], recipe.steps, recipe.shift_tiles, recipe.batch_size) == (2e-4, (1, 2, 3, 4), False, 5)
    assert recipe.init == RECIPES["quick"].init


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("peak_rl: 1", "Did you mean peak_lr"),
        ("warmup: 0,1", "warmup is '0,1'"),
        ("steps: 1,2", "steps is '1,2'"),
        ("steps: 10.000", "steps is '10.000'"),
        ("seed: 1\nseed: 2", "seed twice"),
        ("warmup: 3", "--warmup is 3"),
        ("batch_size: -1", "--batch-size is -1"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_bad_recipe_names_the_cause(tmp_path, content, message):
    (tmp_path / "r.yaml").write_text(content)

    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.yaml", RECIPES, {})
