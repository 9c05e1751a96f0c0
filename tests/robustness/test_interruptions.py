"""Kills at random moments, a full disk and two runs at once. `make stress` kills each job 13 times."""

import multiprocessing
import os
import shutil
import time

import h5py
import numpy as np
import pytest
from pyarrow import parquet
from safetensors.numpy import load_file

import slidefree
from tests.support import run_limited, save_ome, texture

KILLS = int(os.environ.get("SLIDEFREE_KILLS", 1))
JOBS = "embed", "stain", "dataset", "train"


@pytest.fixture(scope="module")
def start():
    """Starts a job in a child of a process that has already paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    modules = [f"slidefree.workflows.{name}" for name in ("embed", "stain", "dataset", "train_stainer")]
    context.set_forkserver_preload([*modules, "slidefree.reports.charts", "torch._dynamo", "tests.support"])

    def start(job, out, max_bytes=None):
        (name, arguments, options), errors = job(out), context.SimpleQueue()
        child = context.Process(target=run_limited, args=(name, arguments, options, max_bytes, errors))
        child.start()
        child.error = lambda: child.join() or (None if errors.empty() else errors.get())
        return child

    return start


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, simulated, encoder, stainer, volumes, tiny_stain):
    stack = save_ome(tmp_path_factory.mktemp("in") / "a.ome.tif", np.uint16(999 * texture((3, 200, 520))), "ZYX")
    parts = {"volumes": simulated / "volumes/bit", "he": simulated / "volumes/he", "tile_size": 32}
    training = tiny_stain | {
        "data": volumes,
        "recipe": "quick",
        "guidance_share": 1,
        "steps": (4, 2),
        "pair_stage_share": 0.5,
    }
    return {
        "embed": lambda out: ("embed", [simulated / "slides/he"], {"model": encoder, "out": out, "tile_size": 32}),
        "stain": lambda out: ("stain", [stack], {"model": stainer, "out": out / "a.ome.tif"}),
        "dataset": lambda out: ("dataset_histobit3d", [], parts | {"out": out}),
        "train": lambda out: ("train_stainer", [], training | {"out": out}),
    }


def results(folder):
    """What the files that pass for finished hold."""

    def features(path):
        with h5py.File(path) as file:
            return file["features"][:]

    readers = {
        "*.h5": features,
        "*.ome.tif": lambda path: slidefree.open_image(path).volume(),
        "*/*.parquet": lambda path: parquet.read_table(path).to_pylist(),
        "model.safetensors": load_file,
    }
    visible = lambda path: not any(part.startswith(".") for part in path.relative_to(folder).parts)  # noqa: E731
    return {p.name: read(p) for pattern, read in readers.items() for p in folder.glob(pattern) if visible(p)}


@pytest.fixture(scope="module")
def clean(tmp_path_factory, start, jobs):
    """Each job's results, its seconds, and its largest file's size."""
    found = {}
    for name, job in jobs.items():
        child, began = start(job, out := tmp_path_factory.mktemp(name)), time.perf_counter()
        assert child.error() is None
        largest = max(path.stat().st_size for path in out.rglob("*"))
        found[name] = results(out), time.perf_counter() - began, largest
        assert found[name][0]
    return found


def assert_whole_then_finished(start, job, out, expected):
    left = results(out)
    np.testing.assert_equal(left, {name: expected[name] for name in left})
    assert start(job, out).error() is None
    np.testing.assert_equal(results(out), expected)
    assert not [*out.rglob("*.partial"), *out.parent.glob(".*.partial")]


@pytest.mark.parametrize("name", JOBS)
def test_a_kill_at_any_moment_loses_nothing(tmp_path, start, jobs, clean, name):
    expected, seconds, _ = clean[name]
    for moment in (np.arange(KILLS) + np.random.default_rng(0).random(KILLS)) / KILLS:
        child = start(jobs[name], tmp_path / "out")
        child.join(moment * seconds)
        child.kill()
        child.join()

        assert_whole_then_finished(start, jobs[name], tmp_path / "out", expected)
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize("name", JOBS)
def test_a_full_disk_gets_a_message_and_a_rerun_finishes(tmp_path, start, jobs, clean, name):
    expected, _, largest = clean[name]
    for share in np.geomspace(0.5, 0.0005, min(KILLS, 6)):
        error = start(jobs[name], tmp_path / "out", max(1, int(share * largest))).error()

        assert "Free some space" in error and "Traceback" not in error, error
        assert_whole_then_finished(start, jobs[name], tmp_path / "out", expected)
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize("name", JOBS)
def test_two_runs_on_one_output_do_not_mix(tmp_path, start, jobs, clean, name):
    children = [start(jobs[name], tmp_path / "out") for _ in range(2)]

    for error in filter(None, [child.error() for child in children]):
        assert "another run is writing" in error and "Traceback" not in error, error
    assert_whole_then_finished(start, jobs[name], tmp_path / "out", clean[name][0])
