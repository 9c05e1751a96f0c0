from dataclasses import replace

import numpy as np
import pytest
import tifffile
import zarr
from skimage.transform import downscale_local_mean

from slidefree import InputError, open_image
from slidefree.imaging.write import Grid, needs_writing, stored_record, write_bands, write_image
from slidefree.provenance import make_record

RECORD = make_record("test", note="<b>&µ")


def random_image(shape, dtype):
    pixels = (np.random.default_rng(0).random(shape) * 250).astype(dtype)
    axes = "ZYXS" if dtype == np.uint8 and shape[-1] == 3 else "ZYXC"
    return pixels, open_image(pixels, axes=axes, mpp=0.1625, z_step=0.5)


@pytest.mark.parametrize("suffix", [".ome.tif", ".ome.zarr"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 517, 301, 3), np.uint8),
        ((2, 300, 1100, 2), np.uint16),
        ((2, 40, 40, 1), np.float32),
        ((2, 30, 31, 3), np.uint16),
    ],
)
def test_write_then_read_is_exact(tmp_path, suffix, shape, dtype):
    pixels, image = random_image(shape, dtype)

    write_bands(tmp_path / f"a{suffix}", Grid.of(image), image.bands(97), RECORD)

    back = open_image(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(back.volume(), pixels)
    assert Grid.of(back) == Grid.of(image)
    assert stored_record(tmp_path / f"a{suffix}") == RECORD
    assert [path.name for path in tmp_path.iterdir()] == [f"a{suffix}"]


def test_other_readers_see_rgb_the_pyramid_and_the_spacing(tmp_path):
    pixels, image = random_image((2, 1200, 640, 3), np.uint8)
    write_image(tmp_path / "a.ome.tif", image, RECORD)
    write_image(tmp_path / "a.ome.zarr", image, RECORD)

    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        ome = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        levels = [level.asarray() for level in file.series[0].levels]
        assert file.is_bigtiff and file.series[0].axes == "ZYXS"
    assert (ome["SizeC"], ome["Channel"]["SamplesPerPixel"], ome["PhysicalSizeX"], ome["PhysicalSizeZ"]) == (
        3,
        3,
        0.1625,
        0.5,
    )
    group = zarr.open_group(tmp_path / "a.ome.zarr", mode="r")
    assert len(levels) == 3 and (tmp_path / "a.ome.zarr/0/2/1/0/0").is_file()
    for i, level in enumerate(levels):
        np.testing.assert_allclose(level, downscale_local_mean(pixels, (1, 2**i, 2**i, 1)), atol=1)
        np.testing.assert_array_equal(np.moveaxis(group[str(i)][:], 0, -1), level)
    assert group.attrs["multiscales"][0]["datasets"][2]["coordinateTransformations"][0]["scale"] == [1, 0.5, 0.65, 0.65]


@pytest.mark.parametrize("name", ["a.ome.tif", "a.ome.zarr"])
def test_a_failed_write_keeps_the_earlier_output_and_leaves_nothing(tmp_path, name):
    pixels, image = random_image((2, 300, 40, 3), np.uint8)
    write_image(tmp_path / name, image, RECORD)

    def full_disk():
        yield pixels[1]
        raise OSError(28, "No space left on device")

    with pytest.raises(InputError, match="No space left"):
        write_bands(tmp_path / name, Grid.of(image), full_disk(), RECORD)

    np.testing.assert_array_equal(open_image(tmp_path / name).volume(), pixels)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    write_image(tmp_path / name, replace(image, mpp=None, z_step=None), RECORD)
    assert open_image(tmp_path / name).mpp is None


def test_a_file_of_the_users_is_never_replaced(tmp_path):
    tifffile.imwrite(tmp_path / "mine.ome.tif", np.ones((9, 9)))
    (tmp_path / "mine.zarr").mkdir()
    (tmp_path / "mine.zarr/notes.txt").write_text("x")

    for name in ("mine.ome.tif", "mine.zarr"):
        with pytest.raises(InputError, match="did not write it"):
            needs_writing(tmp_path / name, RECORD, [])
