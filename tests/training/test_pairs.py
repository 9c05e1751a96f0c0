"""Phantoms, fluorescence and teachers as sources of pairs."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import ndimage
from skimage.color import hed_from_rgb

import slidefree
from slidefree.data.phantoms import grow_phantom, nuclei_in, refraction
from slidefree.data.simulator.microscopes import BIT_WAVELENGTH, ILLUMINATION_NA
from slidefree.imaging.colorize import ABSORPTION
from slidefree.imaging.nuclei.signal import haematoxylin
from slidefree.imaging.phase import fit_optics, flips_through_focus
from slidefree.metrics.nuclei import dice
from slidefree.training.recipe import load_recipe
from slidefree.training.stainer.imitation import Imitation
from slidefree.training.stainer.losses import guidance_loss
from slidefree.training.stainer.recipes import RECIPES
from slidefree.training.stainer.setup import Setup
from slidefree.workflows.demo import MODELS
from tests.support import psnr, save_ome


def read(cohort, part, name="V002"):
    return slidefree.open_image(cohort / part / f"{name}.ome.tif").volume().squeeze()


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return slidefree.simulate(out=tmp_path_factory.mktemp("cohort"), preset="small", parts="volumes")


@pytest.fixture(scope="module")
def picture(cohort):
    return read(cohort, "truth/he")[12] / np.float32(255)


def test_a_phantoms_nuclei_lie_where_its_pictures_do_and_end_in_depth(picture):
    phantom = grow_phantom(picture, 0.5, 1, 8, ABSORPTION * 0.6, np.random.default_rng(0))

    masks = [nuclei_in(np.exp(-plane), 0.5, 8) > 0 for plane in phantom[[12, 13, 22, 30]]]

    densities = [
        ndimage.gaussian_filter(1.0 * mask, 12).ravel() for mask in (np.mean(masks, 0), nuclei_in(picture, 0.5, 8) > 0)
    ]
    assert np.corrcoef(*densities)[0, 1] > 0.6
    assert dice(masks[0], masks[1]) > 0.7 > 0.5 > dice(masks[0], masks[2])


def test_the_fit_finds_the_simulators_optics_and_fluorescence_does_not_flip(cohort, picture):
    stacks = [read(cohort, "volumes/bit", name).astype(np.float32) for name in ("V001", "V002")]
    rng = np.random.default_rng(0)

    optics = fit_optics(stacks, [refraction(grow_phantom(picture, 0.5, 1, 8, ABSORPTION * 0.6, rng), rng)], 0.5, 1)

    assert (optics.wavelength, optics.illumination) == pytest.approx((BIT_WAVELENGTH, ILLUMINATION_NA), rel=0.2)
    assert flips_through_focus(stacks, 0.5, 1)
    assert not flips_through_focus([read(cohort, "volumes/fluorescence")[..., 0].astype(np.float32)], 0.5, 1)


def test_the_guidance_loss_is_the_trusted_error_in_colour_and_haematoxylin():
    stain, target = np.random.default_rng(0).random((2, 2, 6, 7, 5))
    stain = stain[..., :3]

    loss = guidance_loss(*(torch.tensor(x).permute(0, 3, 1, 2).float() for x in (stain, target)), 4.5)

    ours, theirs = (-np.log(x + 0.05) @ hed_from_rgb[:, 0] for x in (stain, target[..., :3]))
    weight = 1 + 4.5 * (ours > theirs) * (ndimage.maximum_filter(theirs, (1, 5, 5)) - theirs).clip(max=1)
    nuclear = target[..., 4] * weight * np.abs(ours - theirs) ** 1.3
    expected = (target[..., 3:4] * (stain - target[..., :3]) ** 2).mean() + 0.3 * nuclear.mean()
    assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shift", [(0, 0), (4, -3)])
def test_the_target_has_the_true_nuclei_although_the_fluorescence_is_shifted_and_in_another_order(
    tmp_path, cohort, tiny_stain, shift
):
    truth = read(cohort, "truth/nuclei") > 0
    glow = np.random.default_rng(0).poisson(30 + 200 * ndimage.shift(1.0 * truth, (0, *shift), order=0))
    dyes = np.stack([read(cohort, "volumes/fluorescence")[..., 1], glow], 1).astype(np.uint16)
    file = save_ome(tmp_path / "glow.ome.tif", dyes, "ZCYX", names=["eosin", "Hoechst"])
    sources = {"volumes": cohort / "volumes/bit/V002.ome.tif", "he": cohort / "volumes/he/H002.ome.tif"}
    data = slidefree.dataset_histobit3d(**sources, fluorescence=file, out=tmp_path / "data")

    setup = Setup(data, load_recipe("quick", RECIPES, tiny_stain | {"guidance_share": 1}))

    target = setup.crops.pairs[0].views[0].plane(12)[8:-8, 8:-8, -5:-2]
    assert dice(haematoxylin(target) > haematoxylin(target).max() / 2, truth[12, 8:-8, 8:-8]) > 0.9
    assert isinstance(setup.objective("pretrain"), Imitation) and setup.recipe.network == "compact"


def test_phantoms_alone_teach_where_the_nuclei_are(tmp_path, cohort):
    data = slidefree.dataset_histobit3d(volumes=cohort / "volumes/bit", he=cohort / "volumes/he", out=tmp_path / "data")
    sizes = {"width": 6, "phantoms": 4, "tile_size": 32, "pair_lr": 4e-3, "steps": (0, 50)}

    model = slidefree.train_stainer(
        data=data, out=tmp_path / "run", recipe="quick", validation_features="none", **sizes
    )

    darkness = haematoxylin(slidefree.stain(cohort / "volumes/bit/V004.ome.tif", model=model) / 255)
    truth = read(cohort, "truth/nuclei", "V004") > 0
    assert (
        dice(darkness > np.quantile(darkness, 1 - truth.mean()), truth) > 0.45
    )  # No threshold on the input gets 0.25.


def test_a_student_learns_its_teachers_stain_from_volumes_alone(tmp_path, cohort, cli):
    volume, teacher = cohort / "volumes/bit/V001.ome.tif", MODELS / "stainer"
    data = slidefree.dataset_histobit3d(volumes=volume, out=tmp_path / "data")
    command = "train", "stainer", "--data", data, "--out", tmp_path / "student", "--recipe", "distill"
    sizes = "--steps=0,300 --tile-size=32 --teacher-megapixels=0.5 --validation-features=none --flat-share=0"

    assert "--init" in cli(*command)[2]
    assert cli(*command, "--init", teacher, *sizes.split())[0] == 0

    taught, learnt = (slidefree.stain(volume, model=model) for model in (teacher, tmp_path / "student"))
    assert psnr(taught, learnt) > 2 + psnr(taught, np.broadcast_to(taught.mean((0, 1, 2)), taught.shape))


def test_a_one_slice_stainer_gains_neighbours_without_losing_what_it_knew(tmp_path, volumes, stainer, tiny_stain):
    still = {"lr": 1e-12, "steps": 1, "fusion": 0.5}

    model = slidefree.train_stainer(data=volumes, out=tmp_path, init=stainer, **tiny_stain | still)

    before, after = (load_file(folder / "model.safetensors") for folder in (stainer, model))
    assert after["context.weight"].shape[1] == 8 and after["context.weight"].abs().max() < 1e-9
    torch.testing.assert_close(after["stem.weight"], before["stem.weight"])


def test_the_demo_stainer_finds_the_nuclei_and_leaves_noise_blank(cohort):
    spacing = {"mpp": 0.5, "z_step": 1}
    noise = slidefree.stain(
        np.random.default_rng(0).normal(900, 9, (12, 128, 128)), model=MODELS / "stainer", **spacing
    )
    stain = slidefree.stain(cohort / "volumes/bit/V004.ome.tif", model=MODELS / "stainer")

    scores = slidefree.evaluate_nuclei(stain, cohort / "truth/nuclei/V004.ome.tif", segmenter="classical", **spacing)

    assert scores["dice"] > 0.7 and noise.min() > 200
