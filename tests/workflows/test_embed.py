import json
import os

import cv2
import h5py
import numpy as np
import pytest
import tifffile
import torch
from transformers import AutoModel, ViTConfig, ViTForImageClassification

import slidefree
from slidefree import InputError, SimplerImageProcessor
from tests.support import cosines, fluorescence_scene, he_scene, save_ome, tiny_encoder


def test_the_file_has_tridents_layout_and_the_models_features(tmp_path, encoder, cli):
    pixels = he_scene((1100, 1300))
    slide = save_ome(tmp_path / "a.1.ome.tif", pixels, "YXS", mpp=0.25, tile=(240, 240))

    status, _, errors = cli("embed", slide, "--model", encoder, "--out", tmp_path / "out", "--precision", "fp32")

    assert status == 0 and "modality he" in errors and (tmp_path / "out/previews/a.1.png").is_file()
    with h5py.File(tmp_path / "out/a.1.h5") as file:
        coords, features, attributes = file["coords"][:], file["features"][:], dict(file["coords"].attrs)
        record = json.loads(file.attrs["slidefree"])
    assert (coords.dtype, features.dtype) == (np.int64, np.float32)
    expected = {"patch_size": 256, "patch_size_level0": 512, "level0_magnification": 40, "target_magnification": 20}
    assert attributes.items() >= (expected | {"level0_width": 1300, "name": "a.1"}).items()
    assert record["version"] == slidefree.__version__ and len(record["model_sha256"]) == 64
    tiles = SimplerImageProcessor(32)([pixels[y : y + 512, x : x + 512] for x, y in coords])
    np.testing.assert_allclose(features, tiny_encoder()(**tiles).pooler_output.detach(), atol=1e-4)


def test_two_pixel_sizes_give_tiles_of_the_same_micrometres(encoder):
    fine = he_scene((1160, 1160))
    coarse = cv2.resize(fine, (640, 640), interpolation=cv2.INTER_AREA)

    a, b = slidefree.embed(fine, model=encoder, mpp=0.32), slidefree.embed(coarse, model=encoder, mpp=0.58)

    np.testing.assert_allclose(a.coords * 0.32, b.coords * 0.58, atol=0.6)
    assert cosines(a.features, b.features).min() > 0.995


def test_bit_depth_and_defects_hardly_matter_and_the_window_is_recorded(encoder):
    scene = fluorescence_scene()
    damaged = np.uint16(scene * 4095).astype(np.float32)
    damaged[300, 300], damaged[310, 310] = np.nan, 65535
    reference = slidefree.embed(scene, model=encoder, mpp=1)

    for pixels, top in [(np.uint8(scene * 255), 255), (np.uint16(scene * 65535), 65535), (damaged, 4095)]:
        result = slidefree.embed(pixels, model=encoder, mpp=1)
        np.testing.assert_array_equal(result.coords, reference.coords)
        assert cosines(result.features, reference.features).min() > 0.999
        window = np.array(result.record["results"]["window"]) / top
        np.testing.assert_allclose(window, reference.record["results"]["window"], atol=0.005)


def test_unscanned_areas_reach_the_encoder_as_glass(encoder):
    pixels = he_scene()
    rgba = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    rgba[(pixels == 242).all(-1) & (np.arange(600) < 200)[:, None]] = 0

    a, b = (slidefree.embed(image, model=encoder, mpp=0.5) for image in (pixels, rgba))

    assert cosines(a.features, b.features).min() > 0.9999


def test_channels_and_slices_are_chosen_and_never_guessed(tmp_path, encoder):
    stack = np.uint16([[fluorescence_scene((200, 220), seed=5 * z + c) * 4095 for c in range(5)] for z in range(2)])
    path = save_ome(tmp_path / "a.ome.tif", stack, "ZCYX", mpp=2, names=list("abcde"))

    with pytest.raises(InputError, match="--z 0 to 1"):
        slidefree.embed(path, model=encoder)
    with pytest.raises(InputError, match=r"5 channels.*--channels"):
        slidefree.embed(path, model=encoder, z=1)
    chosen = slidefree.embed(path, model=encoder, z=1, channels="e,1")
    np.testing.assert_array_equal(
        chosen.features, slidefree.embed(stack[1], model=encoder, mpp=2, channels=[4, 1]).features
    )


def test_a_batch_goes_on_past_bad_files_and_lists_them(tmp_path, encoder, cli):
    slides, out = tmp_path / "slides", tmp_path / "out"
    slides.mkdir()
    tifffile.imwrite(slides / "a-no-size.tif", he_scene())
    cut = save_ome(slides / "b-cut.tif", he_scene(), "YXS", mpp=0.5)
    cut.write_bytes(cut.read_bytes()[:9000])
    save_ome(slides / "blank.tif", np.full((300, 300, 3), 255, np.uint8), "YXS", mpp=0.5)
    save_ome(slides / "C.TIF", he_scene(), "YXS", mpp=0.5)

    status, _, errors = cli("embed", slides, "--model", encoder, "--out", out)

    assert status == 1 and "2 of 4" in errors and "b-cut.tif" in errors
    assert "a-no-size.tif: no pixel size" in errors and "--mpp" in errors
    assert sorted(os.listdir(out)) == ["C.h5", "blank.h5", "previews"]
    with h5py.File(out / "blank.h5") as file:
        assert (file["features"].shape, file["coords"].shape) == ((0, 32), (0, 2))
        assert json.loads(file.attrs["slidefree"])["results"]["status"] == "no tissue"
    filled = slidefree.embed([slides / "a-no-size.tif", slides / "C.TIF"], model=encoder, mpp=1, out=out)
    assert [slide.tile_extent for slide in filled] == [128, 256]


def test_a_rerun_skips_only_what_is_unchanged(tmp_path, encoder):
    slide, out = save_ome(tmp_path / "a.tif", he_scene(), "YXS", mpp=0.5), tmp_path / "out"

    def rewritten(**options):
        before = (out / "a.h5").stat().st_mtime_ns
        slidefree.embed(slide, **{"model": encoder, "out": out} | options)
        return (out / "a.h5").stat().st_mtime_ns != before

    slidefree.embed(slide, model=encoder, out=out)
    assert not rewritten()
    stat = slide.stat()
    save_ome(slide, he_scene(seed=1), "YXS", mpp=0.5)
    os.utime(slide, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert rewritten() and rewritten(mpp=0.6)
    assert rewritten(mpp=0.6, model=tiny_encoder(1)) and rewritten(mpp=0.6, model=tiny_encoder(2))


def test_other_files_and_clashing_ids_are_refused(tmp_path, encoder):
    slide = save_ome(tmp_path / "a.tif", he_scene(), "YXS", mpp=0.5)
    (tmp_path / "a.h5").write_text("mine")

    with pytest.raises(InputError, match="did not write it"):
        slidefree.embed(slide, model=encoder, out=tmp_path)
    with pytest.raises(InputError, match="share the id"):
        slidefree.embed([slide, tmp_path / "other/A.png"], model=encoder, out=tmp_path)


def test_a_classifier_gives_its_class_token_not_a_random_pooler(tmp_path):
    config = ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, image_size=32)
    model, pixels = ViTForImageClassification(config).eval(), he_scene((256, 256))
    model.save_pretrained(tmp_path)

    result = slidefree.embed(pixels, model=tmp_path, mpp=0.5, precision="fp32")

    expected = model.vit(**SimplerImageProcessor(32)(pixels)).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(result.features, expected, atol=1e-5)


def test_wrong_models_get_a_message(tmp_path, stainer):
    (tmp_path / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoModel": "code.Model"}}')

    for model, message in [
        (stainer, "needs an image encoder"),
        (tmp_path, "--trust-remote-code"),
        (tmp_path / "no", "cannot be loaded"),
    ]:
        with pytest.raises(InputError, match=message):
            slidefree.embed(he_scene(), model=model, mpp=1)


@pytest.mark.parametrize(("precision", "least"), [("bf16", 0.999), ("fp16", 0.9999), ("int8", 0.99)])
def test_reduced_precision_stays_close(encoder, precision, least):
    exact, reduced = (
        slidefree.embed(he_scene(), model=encoder, mpp=0.5, precision=p).features for p in ("fp32", precision)
    )

    assert cosines(exact, reduced).min() > least and not np.array_equal(exact, reduced)


def test_an_overflow_is_named():
    model = tiny_encoder()
    with torch.no_grad():
        model.dinov2.encoder.layer[0].mlp.fc1.weight.mul_(1e8)

    with pytest.raises(InputError, match=r"not finite in fp16.*--precision fp32"):
        slidefree.embed(he_scene(), model=model, mpp=0.5, precision="fp16")


def test_the_real_slide_matches_the_plain_baseline(data, dinov2, plain_embed):
    slide = data / "slides/cmu-1-small-region.svs"

    ours = slidefree.embed(slide, model=dinov2, precision="fp32")

    tiles = plain_embed.Tiles(str(slide), [tuple(corner) for corner in ours.coords.tolist()], ours.tile_extent)
    expected = plain_embed.embed(AutoModel.from_pretrained(dinov2), tiles, workers=0)
    assert len(ours.coords) > 40 and cosines(ours.features, expected).min() >= 0.999


@pytest.mark.parametrize(
    ("name", "mpp"),
    [
        ("slides/dapi.ndpi", None),
        ("lightsheet-two-channel/02_nuclear.tif", 0.5),
        ("shg-he-cores/aligned/07_shg.tif", 2),
    ],
)
def test_real_fluorescence_is_embedded(data, dinov2, name, mpp):
    result = slidefree.embed(data / name, model=dinov2, mpp=mpp)

    assert result.record["results"]["modality"] == "fluorescence"
    assert len(result.coords) >= 8 and result.features.shape[1] == 384 and result.features.std(0).mean() > 0.3
