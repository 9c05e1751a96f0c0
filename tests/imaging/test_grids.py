import numpy as np
import PIL.Image
import pytest
import tifffile

from slidefree import open_image
from slidefree.imaging.resample import resized
from slidefree.imaging.tiling import blend_axis, tissue_tiles


@pytest.mark.parametrize("shape", [(37, 51), (250, 333), (100, 120), (3, 2)])
def test_resampling_matches_pillow_whole_and_in_parts(shape, monkeypatch):
    monkeypatch.setattr("slidefree.imaging.resample.BAND_VALUES", 900)
    pixels = np.random.default_rng(0).random((100, 120), np.float32)
    expected = np.asarray(PIL.Image.fromarray(pixels).resize(shape[::-1], PIL.Image.Resampling.BILINEAR))

    view = resized(open_image(pixels), *shape)

    np.testing.assert_allclose(view.plane()[..., 0], expected, atol=1e-5)
    np.testing.assert_allclose(view.read(1, 1, 2, 1)[..., 0], expected[1:3, 1:2], atol=1e-5)


def test_a_level_is_used_only_if_it_has_the_detail(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(np.full((400, 400), 10, np.uint8), subifds=1)
        writer.write(np.full((100, 100), 99, np.uint8), subfiletype=1)
    image = open_image(tmp_path / "a.ome.tif")

    assert [resized(image, side, side).plane().mean().round() for side in (200, 100, 50)] == [10, 99, 99]


def test_blend_weights_sum_to_one_at_every_pixel():
    rng = np.random.default_rng(0)
    for cells in [1, 40, 511, 512, 513, 972, 973, 1302, 1866, *rng.integers(1, 3000, 200)]:
        stride, tile, overlap = rng.choice([1, 4, 16]), rng.choice([16, 64, 512]), rng.uniform(0, 0.75)
        axis, total = blend_axis(cells * stride, tile, min_overlap=overlap, stride=stride), np.zeros(cells * stride)
        assert not (np.array(axis.starts) % stride).any()
        for start, weight in zip(axis.starts, axis.weights, strict=True):
            total[start : start + axis.size] += weight

        np.testing.assert_allclose(total, 1, atol=1e-6)
    assert [len(blend_axis(length, 512).starts) for length in (1302, 1866)] == [3, 4]
    assert [len(blend_axis(length, 512, stride=16).starts) for length in (1312, 1872)] == [3, 4]


def test_tiles_run_row_by_row_and_stay_inside():
    mask = np.zeros((110, 130), bool)
    mask[1:60, 60:129] = True

    assert tissue_tiles(mask, (1100, 1300), 512, min_tissue=0.1).tolist() == [[512, 0], [788, 0], [512, 512]]
    assert tissue_tiles(mask, (40, 40), 512, min_tissue=0.1).tolist() == [[0, 0]]
