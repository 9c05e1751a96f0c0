import numpy as np
import pytest
import tifffile
from scipy import ndimage, signal, special
from skimage.restoration import richardson_lucy

import slidefree
from slidefree import InputError, open_image
from slidefree.imaging.optics import widefield_psf
from slidefree.imaging.write import stored_record
from tests.support import save_ome, texture

OPTICS = {"na": 0.8, "wavelength": 0.46, "mpp": 0.5, "z_step": 2.0}


def three_frames(layer, *, phases=(0, 2.3, 4.0), exposures=(1, 1.08, 0.95), sharpness=0.01, shading=1.0, seed=0):
    """Frames with haze, a camera offset and noise, from an instrument whose steps and lamp are uneven."""
    y, x = np.indices(layer.shape)
    haze = 2 * ndimage.gaussian_filter(layer, 10)
    gratings = [np.tanh(sharpness * np.cos(0.55 * x + 0.13 * y + phase)) / np.tanh(sharpness) for phase in phases]
    light = [
        shading * gain * (haze + layer * (1 + 0.7 * grating)) for grating, gain in zip(gratings, exposures, strict=True)
    ]
    return np.uint16(100 + np.random.default_rng(seed).poisson(light))


def stripe_amplitude(ratio):
    y, x = np.indices(ratio.shape)
    return max(2 * abs(np.mean((ratio / ratio.mean() - 1) * np.exp(1j * k * (0.55 * x + 0.13 * y)))) for k in (1, 2, 3))


@pytest.mark.parametrize("sharpness", [0.01, 2])
def test_one_field_comes_back_without_haze_or_stripes(sharpness):
    layer = 200 + 3000 * texture((200, 260), 1.5) ** 2

    ratio = slidefree.reconstruct(three_frames(layer, sharpness=sharpness)) / layer

    assert stripe_amplitude(ratio) < 0.01 and ratio.std() / ratio.mean() < 0.12
    assert sharpness > 1 or ratio.mean() == pytest.approx(0.7, rel=0.03)


@pytest.mark.parametrize(("per_frame", "stage_sign"), [(False, 1), (True, -1)])
def test_a_mosaic_is_placed_flat_fielded_and_has_no_joins(tmp_path, per_frame, stage_sign):
    layer, rng = 1500 + 6000 * texture((440, 600), 2) ** 2, np.random.default_rng(0)
    shading = np.exp(-0.9 * np.sum((np.indices((160, 180)) / [[[160]], [[180]]] - 0.45) ** 2, 0))
    corners, lines = [(140 * column, 140 * row) for row in range(3) for column in range(4)], ["File;X (µm);Y (µm)"]
    (raw := tmp_path / "raw").mkdir()
    for i, (x, y) in enumerate(corners):
        frames = three_frames(layer[y : y + 160, x : x + 180], shading=shading, seed=i)
        names = [f"f{i}_p{k}.tif" for k in range(3)] if per_frame else [f"f{i}.tif"]
        for name, pixels in zip(names, frames if per_frame else [frames], strict=True):
            tifffile.imwrite(raw / name, pixels, photometric="minisblack")
        lines.append(
            f"{names[0]};{stage_sign * x / 2 + rng.normal(0, 0.5):.1f};{y / 2 + rng.normal(0, 0.5):.1f}".replace(
                ".", ","
            ).replace(",tif", ".tif")
        )
    with pytest.raises(InputError, match="--positions"):
        slidefree.reconstruct(raw, mpp=0.5)
    (raw / "positions.csv").write_text("\n".join(lines), "utf-8")

    out = slidefree.reconstruct(raw, out=tmp_path / "m.ome.tif", mpp=0.5)

    assert stored_record(out)["results"]["corners"] == [list(corner) for corner in corners]
    ratio = ndimage.gaussian_filter(open_image(out).plane()[..., 0] / layer, 5)
    assert open_image(out).mpp == 0.5 and np.abs(ratio / ratio.mean() - 1).max() < 0.03


def test_stage_positions_and_a_flat_come_from_files(tmp_path):
    layer, shading = 1500 + 12000 * texture((120, 240), 2) ** 2, np.linspace(0.6, 1.4, 120) * np.ones((120, 1))
    (tmp_path / "raw").mkdir()
    for name, x in (("a", 120), ("b", 0)):
        planes = {
            "PositionX": [x / 1000] * 3,
            "PositionXUnit": ["mm"] * 3,
            "PositionY": [5] * 3,
            "PositionYUnit": ["mm"] * 3,
        }
        frames = three_frames(layer[:, x : x + 120], shading=shading)
        tifffile.imwrite(
            tmp_path / f"raw/{name}.ome.tif",
            frames,
            photometric="minisblack",
            metadata={"axes": "TYX", "Plane": planes},
        )
    tifffile.imwrite(tmp_path / "flat.tif", np.uint16(1000 * shading))

    mosaic = slidefree.reconstruct(tmp_path / "raw", mpp=1, flat=tmp_path / "flat.tif")

    assert np.corrcoef(mosaic.ravel(), layer.ravel())[0, 1] > 0.97


def test_the_simulated_layer_is_recovered(simulated):
    mosaic, truth = slidefree.reconstruct(simulated / "raw"), open_image(simulated / "truth/in-focus.ome.tif").plane()

    assert min(np.corrcoef(mosaic[..., c].ravel(), truth[..., c].ravel())[0, 1] for c in (0, 1)) >= 0.95


def test_frames_without_a_grating_are_refused():
    with pytest.raises(InputError, match="no shifting grating"):
        slidefree.reconstruct(np.random.default_rng(0).poisson(500, (3, 90, 90)))


def test_the_psf_is_an_airy_disc_in_focus_and_keeps_its_energy():
    psf = widefield_psf(na=0.5, wavelength=0.5, mpp=0.1, z_step=1, depth=3)
    v = 2 * np.pi * 0.1 * np.arange(1, 12)

    middle = psf.shape[1] // 2
    np.testing.assert_allclose(psf[2, middle, middle + 1 :][:11] / psf.max(), (2 * special.j1(v) / v) ** 2, atol=0.02)
    np.testing.assert_allclose(psf.sum((1, 2)), 1 / 5, rtol=0.03)


def beads(shape):
    volume = np.zeros(shape)
    volume[tuple(np.random.default_rng(0).integers(0, shape, (np.prod(shape) // 2000, 3)).T)] = 5000
    return ndimage.gaussian_filter(volume, 1) + 5


def test_deconvolution_agrees_with_scikit_image_away_from_the_borders():
    psf = np.zeros((7, 9, 9))
    psf[3, 4, 4], psf[4, 5, 6] = 1, 0.4  # Lopsided, so that a missing flip would show.
    psf = ndimage.gaussian_filter(psf, 0.8, truncate=2)
    blurred = signal.fftconvolve(beads((48, 90, 90)), psf / psf.sum(), "same")

    ours, theirs = (
        slidefree.deconvolve(blurred, psf=psf, iterations=10),
        richardson_lucy(blurred, psf / psf.sum(), 10, clip=False),
    )

    inner = np.s_[16:-16, 24:-24, 24:-24]
    np.testing.assert_allclose(ours[inner], theirs[inner], rtol=2e-3)


def test_blocks_leave_no_seams_and_the_result_is_nearer_the_truth(tmp_path, monkeypatch):
    truth = beads((10, 60, 330))
    psf = widefield_psf(depth=10, **OPTICS)
    blurred = signal.fftconvolve(np.pad(truth, [(size // 2,) * 2 for size in psf.shape], "reflect"), psf, "valid")
    metadata = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeZ": 2, "Channel": {"EmissionWavelength": [460]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", np.float32(blurred), metadata=metadata)
    whole = slidefree.deconvolve(blurred, **OPTICS)
    monkeypatch.setattr("slidefree.imaging.deconvolution.BLOCK", (64, 64, 64))

    with pytest.raises(InputError, match="--na"):
        slidefree.deconvolve(tmp_path / "a.ome.tif")
    image = open_image(slidefree.deconvolve(tmp_path / "a.ome.tif", na=0.8, out=tmp_path / "b.ome.tif"))

    assert (image.mpp, image.z_step) == (0.5, 2)
    np.testing.assert_allclose(image.volume()[..., 0], whole, atol=0.005 * whole.max())
    assert np.abs(whole - truth).mean() < 0.6 * np.abs(blurred - truth).mean()


def test_colours_follow_beer_lambert_whatever_the_channel_order(tmp_path):
    nuclear, cytoplasm = np.full((2, 60, 100), 100, np.uint16) + np.random.default_rng(0).integers(
        0, 3, (2, 60, 100), np.uint16
    )
    nuclear[:, 20:40] += 3000
    cytoplasm[:, 40:60] += 900
    nuclear[:, 60:80] += 3000
    cytoplasm[:, 60:80] += 900

    rgb = slidefree.colorize(nuclear, cytoplasm=cytoplasm)

    glass, purple, pink, both = rgb[30, [10, 30, 50, 70]] / 255
    assert glass.min() > 0.99 and purple[2] > purple[0] > purple[1] and pink[0] > pink[2] > pink[1]
    np.testing.assert_allclose(both, purple * pink, atol=0.01)
    named = save_ome(tmp_path / "a.ome.tif", np.stack([cytoplasm, nuclear]), "CYX", names=["Eosin", "DRAQ5"])
    np.testing.assert_array_equal(slidefree.colorize(named), rgb)
    np.testing.assert_array_equal(slidefree.colorize(np.stack([nuclear, cytoplasm])), rgb)
    with pytest.raises(InputError, match="--cytoplasm"):
        slidefree.colorize(nuclear)
