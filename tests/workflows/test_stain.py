import shutil
import sys

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import slidefree
from slidefree import BitStainerImageProcessor, InputError, open_image
from slidefree.imaging.write import stored_record
from slidefree.inference import graphs
from slidefree.inference.stain_networks import Routes
from slidefree.inference.stainer import Stainer
from slidefree.models.stainer.image_processing_bit_stainer import NOTEBOOK_RECIPE
from tests.support import psnr, run_python, save_ome, texture, tiny_stainer


def phase(shape, sigma=2):
    return np.uint16(2000 + 1000 * texture(shape, sigma))


@pytest.fixture
def echo(monkeypatch):
    """A network that returns its input, so that the result shows all that happens around it."""
    monkeypatch.setattr(Stainer, "network", lambda self, _: lambda slices: self.processor.stack(slices[:, 0]))


def test_one_tile_is_the_model_on_the_processors_output(stainer):
    volume = phase((3, 64, 48))

    stained = slidefree.stain(volume, model=stainer, precision="fp32")

    expected = tiny_stainer()(**BitStainerImageProcessor(background_sigma=6)(volume)).images.detach()
    assert stained.dtype == np.uint8
    np.testing.assert_allclose(stained, 255 * expected.permute(0, 2, 3, 1), atol=0.51)


@pytest.mark.parametrize("shape", [(2, 517, 301), (1, 40, 40), (130, 65), (3, 9, 200)])
@pytest.mark.parametrize("recipe", [{}, NOTEBOOK_RECIPE])
def test_streaming_in_blended_tiles_equals_the_whole_at_once(tmp_path, echo, shape, recipe):
    volume, processor = phase(shape), BitStainerImageProcessor(**recipe | {"background_sigma": 6})
    tiny_stainer().save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    stained = slidefree.stain(volume, model=tmp_path)

    expected = 255 * processor(volume).pixel_values.permute(0, 2, 3, 1).reshape(*shape, 3)
    np.testing.assert_allclose(stained, expected, atol=1.01 if recipe else 0.51)


@pytest.mark.parametrize("mpp", [0.3, 0.8])
def test_another_pixel_size_is_resampled_and_comes_back_on_its_own_grid(echo, mpp):
    volume = phase((2, 190, 230), sigma=6)

    stained = slidefree.stain(volume, model=tiny_stainer(mpp=0.5), mpp=mpp)

    expected = BitStainerImageProcessor(background_sigma=30 * 0.5 / mpp)(volume).pixel_values[:, 0] * 255
    assert psnr(stained[..., 0], expected) > 42
    with pytest.raises(InputError, match="--mpp"):
        slidefree.stain(volume, model=tiny_stainer(mpp=0.5))


def test_a_saturated_patch_does_not_spread_through_resampling(echo):
    volume, model = phase((190, 230), sigma=4), tiny_stainer(mpp=0.5)
    damaged = volume.copy()
    damaged[50:65, 50:65] = 65535
    far = ~ndimage.binary_dilation(damaged != volume, np.ones((9, 9)))

    clean, result = (slidefree.stain(v, model=model, mpp=0.3).astype(int) for v in (volume, damaged))

    assert np.abs(clean - result)[far].max() <= 5


@pytest.mark.parametrize("name", ["out.ome.tif", "out.ome.zarr"])
def test_the_file_equals_the_array_and_keeps_the_spacing(tmp_path, stainer, cli, name):
    source = save_ome(tmp_path / "in.ome.tif", phase((3, 100, 90)), "ZYX", mpp=0.25, z_step=1)
    command = "stain", source, "--model", stainer, "--out", tmp_path / name

    assert cli(*command)[0] == 0

    image = open_image(tmp_path / name)
    assert (image.axes, image.mpp, image.z_step) == ("ZYXS", 0.25, 1)
    np.testing.assert_array_equal(image.volume(), slidefree.stain(source, model=stainer))
    assert len(stored_record(tmp_path / name)["results"]["window"]) == 2
    assert "already done" in cli(*command)[2]
    assert cli(*command, "--z-step", 2)[0] == 0 and open_image(tmp_path / name).z_step == 2


def test_bad_input_leaves_no_output_and_loses_nothing(tmp_path, stainer, cli):
    source = save_ome(tmp_path / "in.ome.tif", phase((2, 2, 40, 40)), "ZCYX")
    before = source.read_bytes()

    for out, message in [
        (source, "into the input"),
        (tmp_path / "a.png", ".ome.tif"),
        (tmp_path / "a.ome.tif", "--channels"),
    ]:
        status, _, errors = cli("stain", source, "--model", stainer, "--out", out)
        assert status == 1 and message in errors

    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == before


def test_the_exported_graph_equals_eager_is_cached_and_sends_no_telemetry(stainer, monkeypatch):
    volume = phase((2, 100, 120))
    eager = slidefree.stain(volume, model=stainer, precision="fp32")
    monkeypatch.setattr("slidefree.inference.stain_networks.GRAPH_MIN_WORK", 0)
    monkeypatch.setattr(Routes, "_eager", lambda *_: pytest.fail("it ran eagerly"))

    exported = slidefree.stain(volume, model=stainer, precision="fp32")
    other = slidefree.stain(volume, model=tiny_stainer(1), precision="fp32")
    monkeypatch.setattr(graphs, "_export", None)
    cached = slidefree.stain(volume, model=stainer, precision="fp32")

    assert np.abs(exported.astype(int) - eager).max() <= 1 and psnr(exported, eager) > 70 > psnr(other, eager)
    np.testing.assert_array_equal(cached, exported)
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")


@pytest.mark.parametrize(("precision", "least"), [("bf16", 45), ("fp16", 55), ("int8", 35)])
def test_reduced_precision_stays_close(stainer, precision, least):
    exact, reduced = (slidefree.stain(phase((64, 100)), model=stainer, precision=p) for p in ("fp32", precision))

    assert least < psnr(exact, reduced) < 100


def test_memory_does_not_grow_with_depth(tmp_path, stainer):
    code = """
import sys, tracemalloc, slidefree
from slidefree.inference.stainer import Stainer
Stainer.network = lambda *_: lambda slices: slices.expand(-1, 3, -1, -1)
slidefree.imaging.readers.chunks.MIN_CACHE_BYTES = 0
slidefree.models.stainer.image_processing_bit_stainer.MAX_SAMPLE = 1 << 18
stain = slidefree.stain
for source in sys.argv[2:]:
    tracemalloc.start()
    stain(source, model=sys.argv[1], out=f"{source}.ome.tif")
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
"""
    sources = [save_ome(tmp_path / f"{n}.tif", np.tile(phase((600, 600)), (n, 1, 1)), "ZYX") for n in (1, 20, 100)]

    _, shallow, deep = map(int, run_python(code, stainer, *sources).split())

    assert deep < 1.2 * shallow


def test_the_real_phase_stack(tmp_path, data):
    (tmp_path / "stack").mkdir()
    for plane in data.glob("phase-dapi-neurons/phase_*.png"):
        shutil.copy(plane, tmp_path / "stack")

    out = slidefree.stain(
        tmp_path / "stack", model=tiny_stainer(tile_size=512), out=tmp_path / "a.ome.tif", mpp=0.5, z_step=1
    )

    with tifffile.TiffFile(out) as file:
        assert (file.series[0].axes, file.series[0].shape) == ("ZYXS", (7, 1024, 1024, 3))
        assert 'PhysicalSizeX="0.5"' in file.ome_metadata and 'PhysicalSizeZ="1"' in file.ome_metadata
