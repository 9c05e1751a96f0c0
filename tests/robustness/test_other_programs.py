"""Readers that share no code with our writers."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import tifffile

import slidefree
from slidefree.imaging.write import Grid, write_bands
from slidefree.provenance import make_record
from tests.support import texture, tiny_deep_stainer


@pytest.mark.skipif("BIOFORMATS_JAR" not in os.environ, reason="BIOFORMATS_JAR does not name bioformats_package.jar")
def test_bio_formats_sees_rgb_the_pyramid_and_the_micrometres(tmp_path):
    volume, out = np.tile(np.uint16(999 * texture((2, 512, 512))), (1, 8, 8)), tmp_path / "a.ome.tif"
    slidefree.stain(volume, model=tiny_deep_stainer(tmp_path / "model"), out=out, mpp=0.25, z_step=1.5)
    program = Path(__file__).with_name("Describe.java")

    printed = subprocess.check_output(["java", "-cp", os.environ["BIOFORMATS_JAR"], program, out], text=True)

    assert "seen true 2 3 0.25 1.5 4" in printed
    with tifffile.TiffFile(out) as file:
        for number, level in enumerate(file.series[0].levels):
            rows = np.moveaxis(level.asarray()[-1, -8:], -1, 0)
            assert Path(f"{out}.{number}").read_bytes() == rows.tobytes()


def test_tensorstore_reads_the_zarr(tmp_path, stainer):
    volume = 999 * texture((2, 70, 530))

    out = slidefree.stain(volume, model=stainer, out=tmp_path / "a.ome.zarr", mpp=0.5, z_step=1)

    levels = [
        tensorstore.open({"driver": "zarr", "kvstore": f"file://{out}/{n}"}).result().read().result() for n in "01"
    ]
    np.testing.assert_array_equal(np.moveaxis(levels[0], 0, -1), slidefree.stain(volume, model=stainer))
    assert levels[1].shape == (3, 2, 35, 265)


@pytest.mark.skipif("SLIDEFREE_KILLS" not in os.environ, reason="it writes 4.4 GB; `make stress` runs it")
def test_the_last_plane_of_a_file_over_4_gb_reads_back(tmp_path):
    plane = np.random.default_rng(0).integers(0, 65536, (512, 4096, 1), np.uint16)
    grid = Grid(height=512, width=4096, depth=800, is_stack=True, dtype=plane.dtype, channel_names=("a",))

    write_bands(path := tmp_path / "a.ome.tif", grid, (plane + np.uint16(z) for z in range(800)), make_record("test"))

    assert path.stat().st_size > 2**32
    np.testing.assert_array_equal(slidefree.open_image(path).plane(799), plane + np.uint16(799))
    assert slidefree.open_image(path).read(0, 0, 64, 512, z=799, level=3).any()
    path.unlink()
