"""What slide-free tiles are taught of their H&E. The starting model is one whose tokens are known."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from slidefree import SimplerImageProcessor
from slidefree.data.paired_tiles import PairedTiles
from slidefree.inference.pairs import scaled_tiles
from slidefree.models.simpler.augmentation_simpler import Augmentation
from slidefree.training.simpler.transfer import Transfer


class Colours:
    """Each patch's token is its mean colour, filled up to one length so that a layer norm only scales it."""

    device = torch.device("cpu")

    def __call__(self, pixel_values):
        colours = F.avg_pool2d(pixel_values, 4).flatten(2).mT
        colours = torch.cat([colours, (100 - colours.square().sum(2, keepdim=True)).sqrt()], 2)
        tokens = torch.cat([colours, -colours], 2)
        return types.SimpleNamespace(last_hidden_state=F.pad(tokens, (0, 0, 1, 0)))


@pytest.fixture
def paired(tiles):
    paired = PairedTiles.open(tiles, "train")
    paired.slides = np.arange(len(paired.rows)) % 3  # Few enough in each that all are measured.
    return paired


def he_of(paired, processor):
    return scaled_tiles([paired.read(i) for i in paired.paired.tolist()], "he", processor)


def test_the_targets_are_cut_and_turned_as_the_views_are(paired):
    processor, settings = SimplerImageProcessor(64), Augmentation(global_area=(0.4, 0.6), local_crops=0)
    he = he_of(paired, processor)
    draws = torch.rand(len(he), *settings.draws_shape, generator=torch.Generator().manual_seed(0))
    slides = torch.from_numpy(paired.slides[paired.paired])

    targets = Transfer(Colours(), processor, paired).targets(he, slides, draws, settings.global_area, 8)

    seen = F.avg_pool2d(processor.augment(he, he, settings, draws).targets[: len(he), 1], 8).flatten(1)
    assert np.corrcoef(targets[0, :, 1:, 1].flatten(), seen.flatten())[0, 1] > 0.95
    torch.testing.assert_close(targets[:, :, 0], targets[:, :, 1:].mean(2))


def test_a_slides_stain_is_not_taught(paired, monkeypatch):
    processor, read, found = SimplerImageProcessor(64), paired.read, []
    slides, draws = torch.from_numpy(paired.slides[paired.paired]), torch.full((len(paired.paired), 2, 2, 19), 0.5)
    for tint in (0, 100):
        monkeypatch.setattr(
            paired, "read", lambda i, t=tint: read(i) | {"he": read(i)["he"] // 2 + np.uint8(t * (i % 3 == 0))}
        )
        transfer = Transfer(Colours(), processor, paired)
        found.append(transfer.targets(he_of(paired, processor), slides, draws, (1, 1), 16))

    torch.testing.assert_close(found[0][..., :3], found[1][..., :3])
    # Guessing the mean misses all the variance of the class token, and of the patch tokens.
    assert transfer.loss(torch.zeros_like(found[1]), found[1]).item() == pytest.approx(2, rel=0.1)


def test_tiles_that_are_each_a_slide_keep_their_differences(paired):
    processor, paired.slides = SimplerImageProcessor(64), np.arange(len(paired.rows))
    transfer, draws = Transfer(Colours(), processor, paired), torch.full((len(paired.paired), 2, 2, 19), 0.5)

    targets = transfer.targets(he_of(paired, processor), torch.from_numpy(paired.paired), draws, (1, 1), 16)

    assert transfer.loss(torch.zeros_like(targets), targets).item() == pytest.approx(2, rel=0.3)
