import time

import pytest

from slidefree import InputError
from slidefree.cache import cached
from slidefree.outputs import folder_is_current, staged_file, staged_folder
from slidefree.parallel import map_ahead
from slidefree.provenance import make_record


def write(folder, record, **files):
    with staged_folder(folder, record) as staged:
        for name, text in files.items():
            (staged / name).write_text(text)


def test_a_rerun_replaces_only_its_own_files(tmp_path):
    (tmp_path / "notes").write_text("mine")
    first, second = make_record("job", size=1), make_record("job", size=2)
    write(tmp_path, first, a="1", b="1")

    write(tmp_path, second, a="2")

    assert {path.name for path in tmp_path.iterdir()} == {"a", "notes", "slidefree.json"}
    assert folder_is_current(tmp_path, second) and not folder_is_current(tmp_path, first)
    with pytest.raises(InputError, match="notes: exists"):
        write(tmp_path, first, a="3", notes="ours")
    assert [(tmp_path / name).read_text() for name in ("a", "notes")] == ["2", "mine"]
    with pytest.raises(InputError, match="output of `slidefree job`"):
        write(tmp_path, make_record("other"), c="1")


def test_two_runs_cannot_write_one_output(tmp_path):
    with staged_file(tmp_path / "a") as staged:
        staged.write_text("first")
        with pytest.raises(InputError, match="another run"), staged_file(tmp_path / "a"):
            pass

    assert (tmp_path / "a").read_text() == "first"


def test_what_a_killed_run_left_is_cleared(tmp_path):
    (tmp_path / ".a.partial/work").mkdir(parents=True)
    (tmp_path / ".a.partial/work/a").write_text("half")

    with staged_file(tmp_path / "a") as staged, staged.open("a") as file:
        file.write("whole")

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "whole"}


def test_two_runs_that_need_one_cache_entry_build_it_once():
    built = []

    def entry(_):
        return cached("test", "key", lambda folder: built.append(time.sleep(0.2)), keep=1)

    assert len(set(map_ahead(entry, range(2), workers=2))) == 1 and len(built) == 1
