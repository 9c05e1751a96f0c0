import cv2
import numpy as np
import PIL.Image
import pytest
from scipy import ndimage
from torchvision import transforms

from slidefree import BitStainerImageProcessor, SimplerImageProcessor
from slidefree.models.stainer.image_processing_bit_stainer import NOTEBOOK_RECIPE
from tests.support import fluorescence_scene, he_scene, texture

PLAIN = {"image_mean": [0] * 3, "image_std": [1] * 3}
VOLUME = np.uint16(1500 + 900 * texture((3, 150, 170), 2) + 3 * np.arange(170))


def test_he_matches_torchvision():
    tile = PIL.Image.fromarray(he_scene((256, 256)))
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    expected = normalise(transforms.ToTensor()(transforms.Resize(224)(tile)))

    np.testing.assert_allclose(SimplerImageProcessor()(tile).pixel_values[0], expected, atol=0.02)


def test_sixteen_bit_levels_survive_and_bit_depth_does_not_matter():
    processor, scene = SimplerImageProcessor(256, **PLAIN), fluorescence_scene((256, 256))
    deep = processor(PIL.Image.fromarray(np.uint16(scene * 65535))).pixel_values

    assert len(deep.unique()) > 1000
    for other in (np.uint8(scene * 255), np.uint16(scene * 4095), scene):
        np.testing.assert_allclose(processor(other).pixel_values, deep, atol=0.01)
    he = he_scene((256, 256))
    for other in (he.astype(np.uint16) * 257, np.uint16(he / 255 * 4095), he / 255):
        np.testing.assert_allclose(processor(other).pixel_values, processor(he).pixel_values, atol=0.002)


def test_tiles_share_one_window():
    scene = fluorescence_scene((64, 64))

    bright, dim = SimplerImageProcessor(64, **PLAIN)([scene, scene / 4]).pixel_values

    assert dim.max().item() == pytest.approx(bright.max().item() / 4, abs=0.02)


def test_a_stored_channel_map_mixes_and_none_is_dropped_silently(tmp_path):
    tile, mix = np.random.default_rng(0).random((5, 32, 32)), np.random.default_rng(1).dirichlet(np.ones(5), 3)
    SimplerImageProcessor(32, channel_map=mix, **PLAIN).save_pretrained(tmp_path)

    mixed = SimplerImageProcessor.from_pretrained(tmp_path)(tile, window=[[0] * 5, [1] * 5]).pixel_values[0]

    np.testing.assert_allclose(mixed, np.einsum("oc,chw->ohw", mix, tile), atol=1e-6)
    with pytest.raises(ValueError, match="5 channels"):
        SimplerImageProcessor()(tile)


def test_the_papers_recipe_matches_scipy():
    flat = VOLUME - ndimage.gaussian_filter(VOLUME.astype(float), (0, 30, 30), mode="mirror")
    low, high = np.percentile(flat, (1, 99.9))
    x = ((flat - low) / (high - low)).clip(0, 1)

    np.testing.assert_allclose(BitStainerImageProcessor()(VOLUME).pixel_values, np.stack([x, 1 - x, x], 1), atol=1e-4)


def test_the_notebooks_recipe_matches_opencv_to_one_grey_level():
    ours = BitStainerImageProcessor(**NOTEBOOK_RECIPE)(VOLUME).pixel_values[:, 0].numpy() * 255

    for plane, result in zip(VOLUME.astype(np.float32), ours, strict=True):
        ratio = plane / (cv2.GaussianBlur(plane, (0, 0), 50) + 1e-8)
        smooth = cv2.medianBlur(np.uint16((ratio - ratio.min()) / np.ptp(ratio) * 65535), 3)
        low, high = np.percentile(smooth, (1, 99.9))
        difference = np.abs(result - np.uint8((smooth.clip(low, high) - low) / (high - low) * 255)).round()
        assert difference.max() <= 1 and difference.mean() < 0.02


@pytest.mark.parametrize("recipe", [{}, NOTEBOOK_RECIPE])
def test_defects_leave_the_rest_unaffected(recipe):
    processor, damaged = BitStainerImageProcessor(**recipe), VOLUME.astype(np.float32)
    damaged[0, 5, 5], damaged[0, 90, 90], damaged[1, 40:60, 40:60] = 65535, np.nan, 65535
    intact = ~ndimage.binary_dilation(damaged != VOLUME, np.ones((1, 3, 3)))

    result = processor(np.concatenate([damaged, np.full((1, 150, 170), 1500)])).pixel_values[:, 0].numpy()

    assert np.isfinite(result).all()
    assert np.abs(result[:3] - processor(VOLUME).pixel_values[:, 0].numpy())[intact].max() < 0.03
