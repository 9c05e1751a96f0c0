import numpy as np
import PIL.Image
import pytest
import torch
from scipy import ndimage
from torchvision.transforms import functional as TF

from slidefree import SimplerImageProcessor
from slidefree.models.simpler import augmentation_simpler as augment
from slidefree.models.simpler.augmentation_simpler import Augmentation
from tests.support import texture

IMAGES = torch.tensor(0.25 + 0.5 * texture((4, 3, 64, 64), 1.5), dtype=torch.float32)


@pytest.mark.parametrize("size", [20, 48])
def test_a_crop_is_pillows_bicubic_resize_then_a_flip_and_a_turn(size):
    draws = torch.tensor([[0.0, 0.5, 0.25, 0.75, 0.9, 0.1, 0.1]])

    result = augment.crop(IMAGES[:1], size, (0.25, 1), draws)[0, 1]

    expected = PIL.Image.fromarray(IMAGES[0, 1].numpy()).resize(
        (size, size), PIL.Image.Resampling.BICUBIC, (24, 8, 56, 40)
    )
    np.testing.assert_allclose(result, np.asarray(expected)[:, ::-1].T, atol=1e-5)


def test_styles_match_the_full_fourier_transform():
    spectrum = np.fft.fft2(IMAGES.numpy())
    low = np.abs(np.fft.fftfreq(64, 1 / 64)) <= 3
    amplitude = np.where(np.outer(low, low), np.abs(spectrum[2]), np.abs(spectrum))

    result = augment.standardize_styles(IMAGES, donor=2, window=0.1)

    np.testing.assert_allclose(result, np.fft.ifft2(amplitude * np.exp(1j * np.angle(spectrum))).real, atol=1e-5)
    torch.testing.assert_close(result[2], IMAGES[2])
    torch.testing.assert_close(result.mean((2, 3)), IMAGES[2].mean((1, 2)).expand(4, 3))


def test_colour_and_blur_match_their_references():
    draws = torch.tensor([[0.0, 0.75, 0.25, 1.0, 0.5, 0.9]])
    expected = TF.adjust_saturation(TF.adjust_contrast(TF.adjust_brightness(IMAGES[0], 1.2), 0.8), 1.2)
    torch.testing.assert_close(augment.jitter_he(IMAGES[:1], 1, draws)[0], expected, atol=1e-3, rtol=0)

    blurred = augment.blur(IMAGES[:2], 0.5, 2.0, torch.tensor([[0.1, 1.0], [0.9, 1.0]]))
    np.testing.assert_allclose(
        blurred[0, 0, 8:-8, 8:-8], ndimage.gaussian_filter(IMAGES[0, 0], 2)[8:-8, 8:-8], atol=1e-4
    )
    assert torch.equal(blurred[1], IMAGES[1])


def test_a_pair_shares_its_global_geometry_and_a_grey_modality_stays_grey():
    processor, grey = SimplerImageProcessor(32, [0] * 3, [1] * 3), IMAGES[:, :1].repeat(1, 3, 1, 1)
    bare = Augmentation(local_size=16, style_window=(0, 0), jitter=0, blur_sigma=0, noise=0)

    plain, full = processor.augment(grey, grey, bare), processor.augment(IMAGES, grey, Augmentation(local_size=16))

    torch.testing.assert_close(*plain.global_views.chunk(2, 1), atol=1e-5, rtol=0)
    torch.testing.assert_close(plain.targets, plain.global_views[0], atol=1e-5, rtol=0)
    assert not torch.allclose(*plain.global_views, atol=0.01) and not torch.allclose(
        *plain.local_views.chunk(2, 1), atol=0.01
    )
    assert full.local_views.shape == (8, 8, 3, 16, 16) and full.global_views[:, 4:].std(2).max() < 1e-5
