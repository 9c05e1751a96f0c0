import sys
import types
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr

from slidefree import InputError, inspect, open_image
from slidefree.imaging import image_id
from slidefree.imaging.readers.tiff_pixels import SeriesPixels
from tests.support import he_scene, save_ome

RNG = np.random.default_rng(0)
ZCYX = RNG.integers(0, 65536, (4, 3, 70, 90), dtype=np.uint16)
ZYXC = ZCYX.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">"},
        {"rowsperstrip": 7, "compression": "lzw"},
        {"tile": (32, 48), "compression": "zlib", "predictor": True},
        {"tile": (16, 16)},
    ],
)
def test_any_region_equals_the_same_slice_of_the_whole(tmp_path, options):
    image = open_image(save_ome(tmp_path / "a.ome.tif", ZCYX, "ZCYX", **options))
    padded = np.pad(ZYXC, [(0, 0), (100, 200), (100, 200), (0, 0)], constant_values=7)

    for z, y, x, height, width in np.random.default_rng(1).integers((0, -30, -30, 1, 1), (4, 90, 99, 80, 80), (40, 5)):
        region = image.read(y, x, height, width, z=z, fill=7)
        np.testing.assert_array_equal(region, padded[z, y + 100 :, x + 100 :][:height, :width])


@pytest.mark.parametrize("truncate", [False, True])
def test_imagej_hyperstack_takes_axes_and_spacing_from_its_metadata(tmp_path, truncate):
    metadata = {"axes": "TZCYX", "unit": "micron", "spacing": 1.5}
    tifffile.imwrite(
        tmp_path / "a.tif", ZCYX[None], imagej=True, resolution=(4, 4), metadata=metadata, truncate=truncate
    )

    image = open_image(tmp_path / "a.tif")

    assert (image.axes, image.shape, image.mpp, image.z_step) == ("ZCYX", ZCYX.shape, 0.25, 1.5)
    np.testing.assert_array_equal(image.volume(), ZYXC)


def test_channels_stored_before_slices_and_chosen_by_name(tmp_path):
    path = save_ome(tmp_path / "a.ome.tif", ZCYX.swapaxes(0, 1), "CZYX", names=["DAPI", "Eosin", "SHG"])

    np.testing.assert_array_equal(open_image(path).select_channels("shg, 0").volume(), ZYXC[..., [2, 0]])
    with pytest.raises(InputError, match=r"no channel is called 'GFP'.*1 \(Eosin\)"):
        open_image(path).select_channels("GFP")


@pytest.mark.parametrize(("size", "unit"), [(250, "nm"), (0.00025, "mm"), (0.25, "um"), (0.25, "µm"), (0.25, "μm")])
def test_units_of_length_give_the_same_micrometres(tmp_path, size, unit):
    metadata = {"PhysicalSizeX": size, "PhysicalSizeXUnit": unit, "PhysicalSizeY": size, "PhysicalSizeYUnit": unit}
    tifffile.imwrite(tmp_path / "a.ome.tif", ZCYX[0, 0], metadata=metadata)

    assert inspect(tmp_path / "a.ome.tif")["mpp"] == 0.25


@pytest.mark.parametrize(
    ("resolution", "unit", "mpp"),
    [((72, 72), "inch", None), ((96, 96), "inch", None), ((10, 10), "centimeter", None), ((1, 1), "none", None),
     ((20_000, 20_000), "centimeter", 0.5), ((20_000, 40_000), "centimeter", None)],
)  # fmt: skip
def test_only_a_believable_resolution_tag_is_a_pixel_size(tmp_path, resolution, unit, mpp):
    tifffile.imwrite(tmp_path / "a.tif", ZCYX[0, 0], resolution=resolution, resolutionunit=unit)

    assert inspect(tmp_path / "a.tif")["mpp"] == mpp


def test_given_spacing_overrides_or_only_fills_in(tmp_path):
    path = save_ome(tmp_path / "a.ome.tif", ZCYX, "ZCYX", mpp=0.3)

    assert open_image(path, mpp=1).mpp == 1
    filled = open_image(path, mpp=1, z_step=2, override=False)
    assert (filled.mpp, filled.z_step) == (0.3, 2)


def test_three_slices_are_not_rgb_and_an_ambiguous_file_asks(tmp_path):
    planes = ZCYX[0]
    tifffile.imwrite(tmp_path / "pages.tif", planes, photometric="minisblack")
    tifffile.imwrite(tmp_path / "planar.tif", planes, photometric="rgb", planarconfig="separate")

    assert inspect(tmp_path / "pages.tif")["axes"] == inspect(planes)["axes"] == "ZYX"
    with pytest.raises(InputError, match="--axes ZYX"):
        open_image(tmp_path / "planar.tif")
    np.testing.assert_array_equal(open_image(tmp_path / "planar.tif", axes="zyx").volume()[..., 0], planes)
    np.testing.assert_array_equal(open_image(tmp_path / "planar.tif", axes="SYX").plane(), ZYXC[0])


def test_a_stack_appended_page_by_page_keeps_every_slice(tmp_path):
    for plane in ZCYX[:, 0]:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True)

    np.testing.assert_array_equal(open_image(tmp_path / "a.tif").volume()[..., 0], ZCYX[:, 0])


def test_time_points_and_several_images_are_refused_by_name(tmp_path):
    save_ome(tmp_path / "time.ome.tif", ZCYX[:, 0], "TYX")
    with tifffile.TiffWriter(tmp_path / "two.ome.tif") as writer:
        writer.write(ZCYX[0, 0])
        writer.write(ZCYX[0, 1])

    with pytest.raises(InputError, match=r"4 time points.*--axes ZYX"):
        open_image(tmp_path / "time.ome.tif")
    assert open_image(tmp_path / "time.ome.tif", axes="ZYX").depth == 4
    with pytest.raises(InputError, match="2 separate images"):
        open_image(tmp_path / "two.ome.tif")


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"imagej": True}, {"ome": True}, {"metadata": None}])
def test_a_truncated_stack_is_reported_and_never_read_short(tmp_path, options):
    path = tmp_path / "cut.tif"
    tifffile.imwrite(path, ZCYX[:, 0], photometric="minisblack", **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])

    with pytest.raises(InputError, match=r"cut\.tif"):
        open_image(path).volume()


@pytest.mark.parametrize("rest", [0, 0.4])
def test_a_damaged_jpeg_tile_is_reported(tmp_path, rest):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, he_scene(), tile=(256, 256), compression="jpeg")
    with tifffile.TiffFile(path) as file:
        offset, count = file.pages[0].dataoffsets[4], file.pages[0].databytecounts[4]
    with path.open("r+b") as file:
        file.seek(offset + count // 2)
        file.write(bytes(count - count // 2 - int(rest * count)))

    with pytest.raises(InputError, match=r"a\.tif.*x=256, y=256"):
        open_image(path).plane()


@pytest.mark.parametrize("colours", [{"photometric": "rgb"}, {"compressionargs": {"outcolorspace": "rgb"}}, None])
def test_jpeg_tiles_equal_tifffiles(tmp_path, colours):
    pixels = he_scene()[..., slice(None) if colours else 0]
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(256, 256), compression="jpeg", **colours or {})

    np.testing.assert_array_equal(open_image(tmp_path / "a.tif").plane().squeeze(), tifffile.imread(tmp_path / "a.tif"))


def test_each_stored_tile_is_decoded_once_across_threads(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", he_scene(), tile=(48, 48), compression="zlib")
    decoded, decode = Counter(), SeriesPixels.decode

    def counting(self, z, rows, columns):
        decoded[rows.start, columns.start] += 1
        return decode(self, z, rows, columns)

    monkeypatch.setattr(SeriesPixels, "decode", counting)
    monkeypatch.setattr("slidefree.imaging.readers.chunks.MIN_CACHE_BYTES", 0)
    image = open_image(tmp_path / "a.tif")
    with ThreadPoolExecutor(3) as pool:
        for y in range(0, 600, 64):
            list(pool.map(lambda x, y=y: image.read(y, x, 64, 64), range(0, 700, 64)))

    assert len(decoded) == 13 * 15 and set(decoded.values()) == {1}


def test_png_keeps_sixteen_bit_colour_and_alpha_becomes_the_fill(tmp_path):
    rgba = np.dstack([ZYXC[0], np.full((70, 90), 65535, np.uint16)])
    rgba[:10, :, 3] = 0
    cv2.imwrite(str(tmp_path / "a.png"), rgba[..., [2, 1, 0, 3]])

    plane = open_image(tmp_path / "a.png").plane(fill=9)

    np.testing.assert_array_equal(plane[10:], ZYXC[0, 10:])
    assert (plane[:10] == 9).all()


def test_a_fourth_fluorescence_channel_is_not_dropped_as_alpha(tmp_path):
    pixels = RNG.integers(0, 4096, (40, 50, 4), dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb")

    np.testing.assert_array_equal(open_image(tmp_path / "a.tif").plane(), pixels)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "P"), ("a.png", "L"), ("a.JPG", "RGB"), ("a.tif", "P")])
def test_pictures_read_as_pillow_shows_them(tmp_path, name, mode):
    PIL.Image.fromarray(he_scene((60, 80))).convert(mode).save(tmp_path / name)
    shown = PIL.Image.open(tmp_path / name).convert("L" if mode == "L" else "RGB")

    np.testing.assert_array_equal(open_image(tmp_path / name).plane(), np.atleast_3d(shown))


def test_a_folder_of_slices_is_in_numeric_order_without_clutter(tmp_path):
    for z in range(1, 13):
        tifffile.imwrite(tmp_path / f"run2_z{z}.tif", np.full((20, 30), z, np.uint16))
    (tmp_path / "Thumbs.db").write_bytes(b"x")
    (tmp_path / "._run2_z1.tif").write_bytes(b"x")

    assert open_image(tmp_path).volume()[:, 0, 0, 0].tolist() == list(range(1, 13))
    (tmp_path / "run2_z7.tif").unlink()
    with pytest.raises(InputError, match="slice 7 is missing"):
        open_image(tmp_path)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_of_both_versions(tmp_path, zarr_format):
    group = zarr.open_group(tmp_path / "a.ome.zarr", mode="w", zarr_format=zarr_format)
    group.create_array("s0", data=ZCYX.swapaxes(0, 1)[None], chunks=(1, 1, 2, 32, 32))
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    scale = [{"type": "scale", "scale": [1, 1, 1000, 250, 250]}]
    metadata = {"multiscales": [{"axes": axes, "datasets": [{"path": "s0", "coordinateTransformations": scale}]}]}
    group.attrs.update(metadata if zarr_format == 2 else {"ome": metadata})

    image = open_image(tmp_path / "a.ome.zarr")

    assert (image.axes, image.mpp, image.z_step) == ("ZCYX", 0.25, 1)
    np.testing.assert_array_equal(image.volume(), ZYXC)


def test_czi_as_the_makers_library_writes_it(tmp_path):
    czi = pytest.importorskip("pylibCZIrw.czi")
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for z, c in np.ndindex(4, 3):
            file.write(ZCYX[z, c, ..., None], location=(-40, 25), plane={"Z": z, "C": c})
        file.write_metadata(channel_names={0: "DAPI", 1: "Eosin", 2: "SHG"}, scale_x=3e-7, scale_y=3e-7, scale_z=2e-6)
    with czi.create_czi(str(tmp_path / "colour.czi")) as file:
        file.write(np.ascontiguousarray(he_scene((60, 80))[..., ::-1]))

    image = open_image(tmp_path / "a.czi")

    assert (image.axes, image.mpp, image.z_step, image.channel_names) == ("ZCYX", 0.3, 2, ("DAPI", "Eosin", "SHG"))
    np.testing.assert_array_equal(image.volume(), ZYXC)
    np.testing.assert_array_equal(open_image(tmp_path / "colour.czi").plane(), he_scene((60, 80)))


def test_nd2_spacing_counts_only_where_calibrated(tmp_path, monkeypatch):
    """No open library writes ND2, so this stands in for the file."""
    nd2, space = pytest.importorskip("nd2"), types.SimpleNamespace
    volume = space(axesCalibration=(0.4, 0.4, 1.0), axesCalibrated=(True, True, False))
    channels = [space(channel=space(name=name), volume=volume) for name in "abc"]
    members = {"sizes": dict(zip("ZCYX", ZCYX.shape, strict=True)), "shape": ZCYX.shape, "dtype": ZCYX.dtype}
    members |= {"metadata": space(channels=channels), "to_dask": lambda: ZCYX, "close": lambda: None}
    assert all(hasattr(nd2.ND2File, name) for name in members)
    assert set(vars(volume)) <= set(nd2.structures.Volume.__annotations__)
    monkeypatch.setattr(nd2, "ND2File", lambda path: space(**members))
    (tmp_path / "a.nd2").touch()

    image = open_image(tmp_path / "a.nd2")

    assert (image.mpp, image.z_step, image.channel_names) == (0.4, None, ("a", "b", "c"))
    np.testing.assert_array_equal(image.volume(), ZYXC)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nd2", None)
    (tmp_path / "a.nd2").touch()

    with pytest.raises(InputError, match="pip install nd2"):
        open_image(tmp_path / "a.nd2")


@pytest.mark.parametrize("name", ["cmu-1-small-region.svs", "dapi.ndpi"])
def test_scanner_files_equal_openslide(data, name):
    import openslide

    slide, image = openslide.OpenSlide(data / "slides" / name), open_image(data / "slides" / name)

    assert image.mpp == pytest.approx(float(slide.properties["openslide.mpp-x"]))
    assert [(level.width, level.height) for level in image.levels] == list(slide.level_dimensions)
    np.testing.assert_array_equal(
        image.read(900, 1000, 700, 600), np.array(slide.read_region((1000, 900), 0, (600, 700)))[..., :3]
    )


def test_ids_keep_their_dots():
    assert [image_id(name) for name in ("a.1.tif", "x/a.2.ome.tif", "B.TIF", "c.ome.zarr/")] == ["a.1", "a.2", "B", "c"]
