import numpy as np
import pytest

import slidefree
from slidefree.reports import viewer
from tests.support import save_ome, texture


def pixels(page, name):
    page.wait_for_selector("body[data-ready]")
    script = "c => [c.height, c.width, [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data]]"
    height, width, values = page.locator(f"#{name}").evaluate(script)
    return np.reshape(values, (height, width, 4))[..., :3]


def test_the_page_shows_the_right_slice_side_and_outlines(balls, tmp_path, browser):
    spacing, kept, invented, missed = (1, 0.5, 0.5), (6, 10, 10, 4), (6, 10, 50, 4), (6, 26, 30, 4)
    found, truth = (balls(spheres, (13, 96, 128), spacing) for spheres in ([kept, invented], [kept, missed]))
    stain = np.where(found[..., None] > 0, np.uint8([70, 40, 130]), np.uint8([240, 190, 220]))
    ramp = np.broadcast_to(np.arange(13, dtype=np.uint16)[:, None, None], truth.shape)
    stained = save_ome(tmp_path / "<b>=1+1.ome.tif", stain, "ZYXS", mpp=0.5, z_step=1)

    slidefree.evaluate_nuclei(stained, truth, segmenter="classical", viewer=tmp_path / "v.html", input=ramp)

    with browser(tmp_path / "v.html") as page:
        middle = pixels(page, "xy")
        assert page.locator("b").count() == 0 and "<b>=1+1" in page.inner_text("header")
        assert middle[40, 40] == pytest.approx([128] * 3, abs=15) and middle[40, 90] == pytest.approx(
            stain[6, 40, 90], abs=4
        )
        for name, (_, y, x, _) in {"kept": kept, "invented": invented, "missed": missed}.items():
            where = np.argwhere((middle == viewer.COLOURS[name]).all(-1))
            assert where.mean(0) == pytest.approx([2 * y, 2 * x], abs=1) and f"1 {name}" in page.inner_text("header")
        page.uncheck("#invented")
        page.fill("#swipe", "0")
        box = page.locator("#xy").bounding_box()
        page.locator("#xy").click(position={"x": box["width"] * 100.5 / 128, "y": box["height"] * 20.5 / 96})
        xz, yz = pixels(page, "xz"), pixels(page, "yz")
        assert xz.shape[:2] == (26, 128)  # True to scale.
        assert xz[13, 98] == pytest.approx([70, 40, 130], abs=12) and yz[18, 13] == pytest.approx([70, 40, 130], abs=12)
        page.fill("#swipe", "100")
        page.fill("#depth", "12")
        assert pixels(page, "xy")[40, 90].min() > 250 and "slice 12, 12 µm" in page.inner_text("header")


def test_stain_writes_the_viewer_but_never_over_a_users_page(stainer, tmp_path, cli, browser):
    image = save_ome(tmp_path / "a.ome.tif", (999 * texture((64, 64))).astype("u2"), "YX")
    command = "stain", image, "--model", stainer, "--out", tmp_path / "b.ome.tif", "--viewer"
    (tmp_path / "mine.html").write_text("<p>Mine")

    assert cli(*command, tmp_path / "mine.html")[0] == 1 and not (tmp_path / "b.ome.tif").exists()
    assert cli(*command, tmp_path / "v.html")[0] == 0 == cli(*command, tmp_path / "v.html")[0]

    with browser(tmp_path / "v.html") as page:
        shown, stain = pixels(page, "xy")[8:28, 36:], slidefree.open_image(tmp_path / "b.ome.tif").plane()[8:28, 36:]
        assert np.abs(shown.mean((0, 1)) - stain.mean((0, 1))).max() < 3


def test_noise_which_compresses_worst_stays_within_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(viewer, "PAGE_BYTES", 200_000)
    noise = np.random.default_rng(0).integers(256, size=(4, 400, 400, 3), dtype=np.uint8)

    assert slidefree.view(noise[..., 0], noise, out=tmp_path / "v.html", axes="ZYX").stat().st_size < 210_000
