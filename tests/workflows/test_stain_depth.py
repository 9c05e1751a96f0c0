"""Neighbouring slices, seams, doubt, unfamiliar input and live frames."""

import json

import numpy as np
import pytest
import torch
from scipy import interpolate
from skimage.color import hed_from_rgb
from transformers import AutoImageProcessor, AutoModel

import slidefree
import slidefree.models
from slidefree import BitStainerImageProcessor, InputError, open_image
from slidefree.imaging.write import stored_record
from slidefree.inference.batches import Backoff
from slidefree.inference.familiarity import usual_ranges
from slidefree.inference.stainer import Stainer
from tests.support import psnr, save_ome, texture, tiny_deep_stainer, tiny_stainer


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny_deep_stainer(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def phase(simulated):
    return open_image(simulated / "volumes/bit/V002.ome.tif").volume()[..., 0]


@pytest.mark.parametrize("z_step", [0.4, 1, 3])
def test_neighbours_lie_at_their_micrometres(z_step):
    processor = BitStainerImageProcessor(background_sigma=6, context_offsets=(-2, -1, 1, 2))

    inputs = processor(texture((6, 20, 24)), z_step=z_step)

    depths = np.arange(6) * z_step
    between = interpolate.make_interp_spline(depths, inputs.pixel_values[:, 0], k=1)
    expected = between((depths[:, None] + [-2, -1, 1, 2]).clip(0, depths[-1]))
    np.testing.assert_allclose(inputs.context_values, expected, atol=1e-3)


def test_stain_is_the_model_on_the_processors_output_and_a_single_image_works(deep, phase):
    model, processor = AutoModel.from_pretrained(deep), AutoImageProcessor.from_pretrained(deep)

    for volume in (phase[:, :70, :45], phase[3]):
        expected = 255 * model(**processor(volume, z_step=0.8)).images.detach().permute(0, 2, 3, 1).squeeze()
        np.testing.assert_allclose(
            slidefree.stain(volume, model=deep, z_step=0.8, precision="fp32"), expected, atol=0.51
        )
    with pytest.raises(InputError, match="--z-step"):
        slidefree.stain(phase, model=deep)


def test_a_stack_saved_the_other_way_round_gets_the_same_stain(deep, phase, capsys):
    forwards = slidefree.stain(phase[:7], model=deep, z_step=0.5)

    backwards = slidefree.stain(phase[6::-1], model=deep, z_step=0.5)

    np.testing.assert_allclose(backwards[::-1], forwards, atol=1)
    assert capsys.readouterr().err.count("the other way") == 1


def test_the_compact_stainer_leaves_no_seam(tmp_path, deep):
    volume = 999 * texture((2, 301, 455))

    tiled = slidefree.stain(volume, model=tiny_deep_stainer(tmp_path, tile_size=160), z_step=1)

    assert psnr(tiled, slidefree.stain(volume, model=deep, z_step=1)) > 50


def test_all_tiles_of_a_volume_get_their_mean_style():
    volume, model = texture((3, 64, 64)) * np.reshape([999, 300, 9], (3, 1, 1)), tiny_stainer(volume_style=True)
    inputs = BitStainerImageProcessor()(volume)

    stained = slidefree.stain(volume, model=model, precision="fp32")

    shared, own = (
        model(**inputs, style=style).images.detach() for style in (model(**inputs).style.mean(0)[None], None)
    )
    np.testing.assert_allclose(stained, 255 * shared.permute(0, 2, 3, 1), atol=0.51)
    assert (shared - own).abs().max() > 2 / 255


@pytest.mark.parametrize("suffix", ["tif", "zarr"])
def test_doubt_is_the_change_of_haematoxylin_under_a_half_turn(tmp_path, stainer, cli, suffix):
    volume = np.uint16(999 * texture((2, 64, 64)))
    source = save_ome(tmp_path / "in.ome.tif", volume, "ZYX", mpp=10)
    out = tmp_path / f"a.1.ome.{suffix}"

    assert cli("stain", source, "--model", stainer, "--out", out, "--doubt")[0] == 0

    stains = open_image(out).volume(), slidefree.stain(volume[:, ::-1, ::-1], model=stainer)[:, ::-1, ::-1]
    first, second = ((-np.log(np.maximum(x / 255, 1 / 64)) @ hed_from_rgb[:, 0]).clip(0) for x in stains)
    doubt = open_image(tmp_path / f"a.1.doubt.ome.{suffix}")
    assert (doubt.mpp, doubt.shape) == (10, volume.shape) and doubt.volume().std() > 5
    expected = 255 / 0.15 * np.abs(first - second) * (0.5 / first.clip(0.5)) ** 2
    assert np.abs(doubt.volume()[..., 0] - expected.clip(0, 255)).mean() < 0.5
    np.testing.assert_array_equal(slidefree.stain(source, model=stainer, doubt=True)[1], doubt.volume()[..., 0])


def test_the_viewer_shows_the_doubt_and_can_hide_it(tmp_path, browser):
    model = tiny_stainer()
    model.head.weight.data *= 30
    slidefree.stain(999 * texture((2, 64, 64)), model=model, viewer=tmp_path / "a.html")

    with browser(tmp_path / "a.html") as page:
        page.wait_for_selector("body[data-ready]")
        veiled = page.evaluate("xy.toDataURL()")
        page.uncheck("#doubt")
        assert page.evaluate("xy.toDataURL()") != veiled


def test_unfamiliar_input_is_reported_first_and_recorded(tmp_path, phase, capsys):
    folder = tiny_deep_stainer(tmp_path / "model")
    usual = usual_ranges([Stainer(folder).view(open_image(phase, z_step=1))[0]])
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"usual": usual}))

    slidefree.stain(3 * phase[1:].astype(float), model=folder, z_step=1)
    assert "unlike" not in capsys.readouterr().err
    slidefree.stain(
        np.random.default_rng(0).poisson(99, phase.shape), model=folder, z_step=1, out=tmp_path / "a.ome.tif"
    )

    errors = capsys.readouterr().err
    assert 0 < errors.index("more fine detail") < errors.index("Staining")
    assert "more fine detail" in stored_record(tmp_path / "a.ome.tif")["results"]["unlike_training"]


def test_live_frames_keep_the_first_window(deep, phase):
    live, model = slidefree.LiveStainer(deep, z_step=1, precision="fp32"), AutoModel.from_pretrained(deep)
    processor = AutoImageProcessor.from_pretrained(deep)
    window = processor.measure_window([processor.flatten(phase[0].astype(np.float32))])

    live(np.zeros_like(phase[0]))  # The shutter is still shut.
    np.testing.assert_allclose(live(phase[0]), slidefree.stain(phase[0], model=deep, precision="fp32"), atol=1)
    for frame, middle in ((phase[1] // 2, 0), (phase[:5], 2)):
        expected = model(**processor(frame, window=window, z_step=1)).images[middle].detach().permute(1, 2, 0)
        np.testing.assert_allclose(live(frame), 255 * expected, atol=1)
    with pytest.raises(InputError, match="one channel"):
        live(np.zeros((32, 32, 3)))


def test_running_out_of_memory_halves_the_batch_and_loses_no_sample():
    def doubled(samples, room=3):
        if len(samples) > room:
            raise torch.OutOfMemoryError
        return 2 * samples

    network = Backoff(doubled, 128)

    assert network(torch.arange(21)).tolist() == list(range(0, 42, 2)) and network.size == 2
    with pytest.raises(InputError, match="even one tile"):
        Backoff(lambda samples: doubled(samples, 0), 4)(torch.arange(4))
