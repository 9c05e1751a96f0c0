"""One scene, saved in the ways that people save it, gives one result."""

import json

import numpy as np
import pytest
import tifffile
from shapely.geometry import shape

import slidefree
from slidefree.imaging.readers import scanners
from slidefree.metrics.nuclei import dice
from tests.support import he_scene, psnr, save_ome

DEPTHS = {"8-bit": (255, np.uint8), "12-bit": (4095, np.uint16), "16-bit": (65535, np.uint16), "float": (1, np.float32)}


@pytest.fixture(scope="module")
def glow(simulated):
    volume = slidefree.open_image(simulated / "volumes/fluorescence/V002.ome.tif").volume().astype(float)
    return volume / volume.max((0, 1, 2))


def jobs(stainer):
    spacing = {"mpp": 0.5, "z_step": 1}
    return {
        "stain": lambda x: slidefree.stain(x[..., 0], model=stainer, **spacing),
        "colorize": lambda x: slidefree.colorize(x),
        "nuclei": lambda x: slidefree.nuclei(x[..., 0], segmenter="classical", **spacing) > 0,
    }


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("command", ["stain", "colorize", "nuclei"])
def test_the_bit_depth_hardly_matters(glow, stainer, command, depth):
    (top, dtype), job = DEPTHS[depth], jobs(stainer)[command]

    exact, saved = job(glow), job((glow * top).round(0 if top > 1 else 7).astype(dtype))

    assert dice(exact, saved) > 0.95 if command == "nuclei" else psnr(exact, saved) > 33


@pytest.mark.parametrize("command", ["stain", "colorize", "nuclei"])
def test_a_hot_pixel_a_saturated_patch_and_a_nan_leave_the_other_slices_alone(glow, stainer, command):
    clean, job = (4095 * glow).astype(np.float32), jobs(stainer)[command]
    damaged = clean.copy()
    damaged[0, 9, 9], damaged[0, 40:60, 40:60], damaged[0, 80, 20] = 65535, 65535, np.nan

    exact, result = job(clean)[2:], job(damaged)[2:]

    assert dice(exact, result) > 0.95 if command == "nuclei" else psnr(exact, result) > 35


@pytest.mark.parametrize(("unit", "per_um"), [("nm", 1000), ("mm", 0.001), ("um", 1)])
def test_a_ball_has_its_true_volume_in_any_unit(tmp_path, unit, per_um):
    z, y, x = (np.indices((21, 81, 81)) - np.reshape((10, 40, 40), (3, 1, 1, 1))) * np.reshape(
        (1, 0.25, 0.25), (3, 1, 1, 1)
    )
    metadata = {"axes": "ZYX"}
    for axis, step in zip("ZYX", (1, 0.25, 0.25), strict=True):
        metadata |= {f"PhysicalSize{axis}": step * per_um, f"PhysicalSize{axis}Unit": unit}
    tifffile.imwrite(tmp_path / "a.ome.tif", np.uint8(z**2 + y**2 + x**2 < 36), metadata=metadata)

    labels = slidefree.nuclei(tmp_path / "a.ome.tif", out=tmp_path / "b.ome.tif", from_masks=True)

    assert (slidefree.inspect(labels)["mpp"], slidefree.inspect(labels)["z_step"]) == pytest.approx((0.25, 1))
    assert slidefree.evaluate_nuclei(labels, labels)["mean_volume_um3"] == pytest.approx(4 / 3 * np.pi * 6**3, rel=0.02)


def test_overlays_count_from_the_scanned_area_and_every_polygon_is_valid(tmp_path, encoder, monkeypatch):
    """A tiled TIFF is a format of OpenSlide's too. It stands in for a scan that states bounds."""
    import openslide

    class Bounded(openslide.OpenSlide):
        @property
        def properties(self):
            stated = {"bounds-x": "256", "bounds-y": "128", "mpp-x": "2", "mpp-y": "2"}
            return dict(super().properties) | {f"openslide.{name}": value for name, value in stated.items()}

    pixels = he_scene((640, 640))
    tifffile.imwrite(tmp_path / "scan.tif", pixels, tile=(128, 128), metadata=None)
    monkeypatch.setattr(openslide, "OpenSlide", Bounded)
    monkeypatch.setitem(slidefree.imaging.readers.READERS, ".tif", scanners.open_scan)
    tiles = slidefree.embed(tmp_path / "scan.tif", model=encoder, out=tmp_path / "features")

    slidefree.cluster(tmp_path / "features", out=tmp_path / "out", prototypes=2)

    (overlay,) = (tmp_path / "out").rglob("*.geojson")
    polygons = [shape(feature["geometry"]) for feature in json.loads(overlay.read_text())["features"]]
    assert all(polygon.is_valid and polygon.area == 64**2 for polygon in polygons)
    np.testing.assert_array_equal([polygon.bounds[:2] for polygon in polygons], tiles.coords - (256, 128))


def test_a_slide_in_one_strip_per_row_band_equals_a_tiled_one(tmp_path, encoder):
    pixels = he_scene((900, 1100))
    layouts = {"tiled": {"tile": (240, 240)}, "strips": {"rowsperstrip": 7, "compression": "lzw"}, "plain": {}}

    slides = [save_ome(tmp_path / f"{name}.tif", pixels, "YXS", mpp=0.5, **how) for name, how in layouts.items()]

    first, *others = slidefree.embed(slides, model=encoder)
    assert all(np.array_equal(first.features, other.features) for other in others)
