import json

import h5py
import numpy as np

import slidefree
from tests.support import he_scene, launch_two, save_ome, texture, tiny_deep_stainer

JOB = """
import json, os, sys, slidefree
from slidefree.inference import encoder, features
folder, model, stainer = sys.argv[1:]
prepare, write, seen = encoder.Encoder.prepare, features.write_features, []
encoder.Encoder.prepare = lambda self, *given: (seen.append(len(given[-1])), prepare(self, *given))[1]
def full_disk(path, coords, batches, **rest):
    if path.stem == "b":
        next(iter(batches))
        raise slidefree.InputError("b: the disk is full")
    write(path, coords, batches, **rest)
features.write_features = full_disk
slidefree.stain(f"{folder}/stack.ome.tif", model=stainer, out=f"{folder}/two.ome.tif", doubt=True)
try:
    slidefree.embed(f"{folder}/slides", model=model, out=f"{folder}/two", min_tissue=0)
except slidefree.BatchError as error:
    with open(f"{folder}/rank{os.environ['RANK']}.json", "w") as file:
        json.dump({"failed": sorted(error.failures), "batches": seen}, file)
"""


def test_two_processes_write_what_one_does_and_go_on_past_failures(tmp_path, encoder):
    (slides := tmp_path / "slides").mkdir()
    for name, shape in {"a": (256, 7 * 256), "b": (1280, 1280), "d": (768, 7 * 256)}.items():
        save_ome(slides / f"{name}.tif", he_scene(shape), "YXS", mpp=0.5)
    (slides / "c.tif").write_bytes(b"II*\0")
    stack = save_ome(tmp_path / "stack.ome.tif", np.uint16(999 * texture((3, 150, 90))), "ZYX", z_step=1)
    stainer = tiny_deep_stainer(tmp_path / "stainer", tile_size=64)
    (tmp_path / "job.py").write_text(JOB)

    launch_two(tmp_path / "job.py", tmp_path, encoder, stainer)

    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert [rank["failed"] for rank in ranks] == [["b", "c"]] * 2
    assert (ranks[0]["batches"][0], ranks[0]["batches"][-2:], ranks[1]["batches"][-1]) == (7, [8, 5], 8)
    assert sorted(path.name for path in (tmp_path / "two").glob("*.h5")) == ["a.h5", "d.h5"]
    for name in "ad":
        alone = slidefree.embed(slides / f"{name}.tif", model=encoder, min_tissue=0)
        with h5py.File(tmp_path / f"two/{name}.h5") as file:
            np.testing.assert_array_equal(file["coords"], alone.coords)
            np.testing.assert_allclose(file["features"], alone.features, atol=1e-5)
    for name, alone in zip(("two", "two.doubt"), slidefree.stain(stack, model=stainer, doubt=True), strict=True):
        np.testing.assert_allclose(slidefree.open_image(tmp_path / f"{name}.ome.tif").volume().squeeze(), alone, atol=1)
