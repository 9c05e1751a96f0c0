import cv2
import numpy as np
import pytest
from scipy import ndimage

from slidefree import open_image
from slidefree.imaging.tissue import detect_tissue
from tests.support import disc, fluorescence_scene, he_scene, texture

SHAPE = 600, 700
RNG = np.random.default_rng(0)


def with_alpha(pixels):
    rgba = np.dstack([pixels, np.full(SHAPE, 255, np.uint8)])
    rgba[:60] = 0
    return rgba


def with_defects(pixels):
    pixels = pixels.copy()
    pixels[20, 20], pixels[300, 300], pixels[280:330, 400:450] = 50, np.nan, 50
    return pixels


SCENES = {
    "white glass": ("he", he_scene()),
    "tinted glass": ("he", he_scene(glass=(130, 145, 170))),
    "black corners": ("he", ndimage.rotate(he_scene(glass=(150, 150, 150)), 8, reshape=False, order=1)),
    "unscanned": ("he", with_alpha(he_scene())),
    "12-bit colour": ("he", he_scene().astype(np.uint16) * 16),
    "grey on white": ("he", he_scene()[..., 1]),
    "16-bit": ("fluorescence", np.uint16(fluorescence_scene() * 65535)),
    "grey saved as RGB": ("fluorescence", np.uint8(np.dstack([fluorescence_scene() * 255] * 3))),
    "blue on black": ("fluorescence", np.uint8(fluorescence_scene()[..., None] * (5, 5, 255))),
    "flat grey on black": ("fluorescence", np.uint8(disc(SHAPE) * 180)),
    "defects": ("fluorescence", with_defects(fluorescence_scene())),
    "fibres": (
        "fluorescence",
        np.uint8(disc(SHAPE) * (abs(texture(SHAPE, 5) - 0.5) < 0.015) * 200 + RNG.poisson(3, SHAPE)),
    ),
}


@pytest.mark.parametrize("name", SCENES)
def test_the_planted_disc_is_found(name):
    modality, pixels = SCENES[name]

    tissue = detect_tissue(open_image(pixels, mpp=1))

    truth = cv2.resize(disc(SHAPE).astype(np.float32), tissue.mask.shape[::-1]) > 0.5
    assert tissue.modality == modality
    assert (tissue.mask & truth).sum() / (tissue.mask | truth).sum() > 0.88


@pytest.mark.parametrize(
    "pixels",
    [
        np.full((*SHAPE, 3), 255, np.uint8),
        np.zeros((*SHAPE, 3), np.uint8),
        np.zeros(SHAPE, np.uint16),
        np.full(SHAPE, np.nan),
        RNG.poisson(100, SHAPE).astype(np.uint16),
        RNG.integers(0, 256, SHAPE, dtype=np.uint8),
        RNG.normal(235, 4, (*SHAPE, 3)).astype(np.uint8),
        RNG.integers(0, 256, (*SHAPE, 3), dtype=np.uint8),
        RNG.poisson(100, (128, 128)).astype(np.uint16),
    ],
)
@pytest.mark.parametrize("mpp", [0.25, 2])
def test_blank_and_noise_hold_no_tissue(pixels, mpp):
    assert not detect_tissue(open_image(pixels, mpp=mpp)).mask.any()


def test_real_images_get_their_modality(data):
    dark = [*data.glob("shg-he-cores/*/*_shg.tif"), *data.glob("lightsheet*/*.tif"), *data.glob("utom*/*_af.png")]
    bright = [*data.glob("shg-he-cores/*/*_he.tif"), *data.glob("utom*/*_he.png"), *data.glob("monuseg*/*_he.tif")]

    for path in [*dark, *bright]:
        tissue = detect_tissue(open_image(path, mpp=2))
        assert tissue.modality == ("he" if path in bright else "fluorescence"), path
        assert tissue.mask.mean() > 0.15, path
