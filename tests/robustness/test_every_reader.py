"""Each kind of troublesome file, through every command that reads an image. The `cli` fixture fails on a traceback."""

import resource
import shutil
import struct
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile

import slidefree
from tests.support import he_scene, save_ome, texture

# X is the file under test, and GOOD a sound one.
COMMANDS = {
    "embed": "embed X --model ENCODER --out OUT",
    "stain": "stain X --model STAINER --out OUT.ome.tif --channels 0",
    "colorize": "colorize X --out OUT.ome.tif --channels 0,1",
    "deconvolve": "deconvolve X --out OUT.ome.tif --na 0.8 --wavelength 0.5 --iterations 1",
    "reconstruct": "reconstruct X --out OUT.ome.tif",
    "register": "register GOOD X --out OUT",
    "nuclei": "nuclei X --out OUT.ome.tif --segmenter classical",
    "evaluate nuclei": "evaluate nuclei X X --segmenter classical",
    "evaluate realism": "evaluate realism X GOOD --features ENCODER --tile-size 32",
    "view": "view X X --out OUT.html",
    "dataset pairs": "dataset pairs TABLE --out OUT --tile-size 32 --aligned",
    "dataset volumes": "dataset histobit3d --volumes X --out OUT",
    "dataset he": "dataset histobit3d --volumes GOOD --he X --out OUT",
    "search": "search X --in FEATURES --model ENCODER",
}
NEED_NO_SIZE = "colorize", "reconstruct", "view"
SCENE = he_scene((160, 160))


@pytest.fixture(scope="module")
def common(tmp_path_factory, encoder):
    from tests.support import tiny_stainer

    folder = tmp_path_factory.mktemp("common")
    tiny_stainer(mpp=1.0).save_pretrained(folder / "stainer")
    good = save_ome(folder / "good.ome.tif", SCENE, "YXS", mpp=1)
    slidefree.embed(good, model=encoder, out=folder / "features", tile_size=64)
    return {"ENCODER": encoder, "STAINER": folder / "stainer", "GOOD": good, "FEATURES": folder / "features"}


@pytest.fixture
def run(cli, common, tmp_path):
    def run(command, file, out=None):
        (tmp_path / "pairs.csv").write_text(f"he,sim\n{common['GOOD']},{file}\n")
        values = common | {"X": file, "TABLE": tmp_path / "pairs.csv"}
        words = [values.get(word, word) for word in COMMANDS[command].split()]
        outs = (str(out or str(word).replace("OUT", str(tmp_path / "out"))) for word in words)
        return cli(*(o if str(word).startswith("OUT") else word for word, o in zip(words, outs, strict=True)))

    return run


def cut_short(path):
    path.write_bytes(save_ome(path, SCENE, "YXS", mpp=1).read_bytes()[:30_000])


def damaged_jpeg_tile(path):
    save_ome(path, SCENE, "YXS", mpp=1, tile=(64, 64), compression="jpeg")
    with tifffile.TiffFile(path) as file:
        middle = file.pages[0].dataoffsets[4] + file.pages[0].databytecounts[4] * 3 // 4
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(b"\xff\xd3" * 8)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_broken_file_is_named_and_leaves_no_output(tmp_path, run, command):
    for spoil in (cut_short, damaged_jpeg_tile, Path.touch, lambda path: path.write_text("<html>Not found</html>")):
        (file := tmp_path / "broken.ome.tif").unlink(missing_ok=True)
        spoil(file)

        status, _, errors = run(command, file)

        assert status == 1 and "broken.ome.tif" in errors.partition("Error:")[2], errors
        if command != "dataset he":  # Its sound input is kept.
            assert not [
                path for path in tmp_path.rglob("*") if "out" in path.relative_to(tmp_path).parts[0] and path.is_file()
            ]


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in NEED_NO_SIZE])
def test_a_printers_resolution_is_no_pixel_size(tmp_path, run, command):
    tifffile.imwrite(tmp_path / "print.tif", SCENE, resolution=(96, 96))

    status, _, errors = run(command, tmp_path / "print.tif")

    assert status == 1 and "print.tif" in errors and "mpp" in errors


def test_a_volume_that_fails_halfway_leaves_no_rows(tmp_path, common):
    damaged_jpeg_tile(tmp_path / "broken.ome.tif")

    with pytest.raises(slidefree.BatchError, match="broken"):
        slidefree.dataset_histobit3d(
            volumes=[tmp_path / "broken.ome.tif", common["GOOD"]], out=tmp_path / "out", tile_size=32
        )

    assert set(slidefree.TileDataset(tmp_path / "out").column("source")) == {"good"}


def huge_tiff(path, **tags):
    tifffile.imwrite(path, np.zeros((16, 16), np.uint8), compression="zlib", metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for name, value in tags.items():
            file.pages[0].tags[name].overwrite(value, dtype="I")
    return path


def huge_png(path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 900_000, 900_000, 8, 2, 0, 0, 0)
    chunks = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in (header, b"IDAT0", b"IEND"))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    return path


def huge_zarr(path, shape, chunks):
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("0", shape=shape, chunks=chunks, dtype="u2")
    axes = [{"name": name} for name in "czyx"]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [{"path": "0"}]}]
    return path


@pytest.mark.parametrize("command", COMMANDS)
def test_a_header_past_the_limits_is_refused_within_a_second_and_a_gigabyte(tmp_path, run, common, command):
    files = [
        huge_tiff(tmp_path / "wide.tif", ImageWidth=4_000_000_000),
        huge_tiff(tmp_path / "strip.tif", ImageWidth=900_000, ImageLength=900_000, RowsPerStrip=900_000),
        huge_png(tmp_path / "large.png"),
        huge_zarr(tmp_path / "deep.ome.zarr", (1, 10**7, 64, 64), (1, 1, 64, 64)),
        huge_zarr(tmp_path / "channels.ome.zarr", (10**5, 1, 64, 64), (1, 1, 64, 64)),
        huge_zarr(tmp_path / "chunk.ome.zarr", (1, 1, 10**5, 10**5), (1, 1, 10**5, 10**5)),
        huge_zarr(tmp_path / "voxels.ome.zarr", (1, 90_000, 900_000, 900_000), (1, 1, 512, 512)),
    ]
    run(command, files[0])  # Pays for the imports.
    before, used = resource.getrlimit(resource.RLIMIT_AS), int(Path("/proc/self/statm").read_text().split()[0]) * 4096
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), before[1]))
    try:
        for file in files:
            start = time.process_time()
            status, _, errors = run(command, file)

            assert status == 1 and file.name in errors and time.process_time() - start < 1, errors
            assert "limit" in errors or "outside 1 to" in errors, errors
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


ODD = {
    "black": (np.zeros((96, 96, 3), np.uint8), "YXS"),
    "white": (np.full((96, 96, 3), 255, np.uint8), "YXS"),
    "noise": (np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8), "YXS"),
    "unscanned": (np.zeros((96, 96, 4), np.uint8), "YXS"),
    "all NaN": (np.full((2, 96, 96), np.nan, np.float32), "CYX"),
    "infinities": (np.where(texture((2, 96, 96)) > 0.8, np.inf, texture((2, 96, 96)) - 0.5).astype("f4"), "CYX"),
    "one row": (SCENE[80:81], "YXS"),
    "one pixel": (SCENE[80:81, 80:81], "YXS"),
    "five channels": (np.uint16(4095 * texture((5, 40, 40))), "CYX"),
    "flat slices": (np.full((3, 40, 40), 7, np.int16), "ZYX"),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_odd_pixels_give_a_finite_result_or_a_message(tmp_path, run, command):
    for name, (pixels, axes) in ODD.items():
        file = save_ome(tmp_path / f"{name}.ome.tif", pixels, axes, mpp=1, z_step=1)

        status, printed, errors = run(command, file)

        assert (status == 0 and "nan" not in printed.split()[1:2]) or "Error: " in errors, name
        if status == 0 and (tmp_path / "out.ome.tif").exists():
            result = slidefree.open_image(tmp_path / "out.ome.tif")
            assert np.isfinite(result.volume()).all() and (result.width, result.mpp) == (
                pixels.shape[axes.index("X")],
                1,
            ), name
        shutil.rmtree(tmp_path / "out", ignore_errors=True)


@pytest.mark.parametrize("command", [name for name, line in COMMANDS.items() if "OUT" in line])
def test_an_output_that_names_the_input_or_a_users_folder_loses_nothing(tmp_path, run, command):
    (folder := tmp_path / "mine.ome.zarr").mkdir()
    file = save_ome(tmp_path / "a.ome.tif", SCENE, "YXS", mpp=1)
    mine = {file: file.read_bytes()} | {
        folder / name: b"mine" for name in ("README.md", "report.html", "a.h5", "x.txt")
    }
    for path, content in mine.items():
        path.write_bytes(content)

    statuses = [run(command, file, out)[0] for out in (file, folder)]

    assert statuses == [1, 1] and all(path.read_bytes() == content for path, content in mine.items())
