"""The page that shows how well two slides were aligned."""

from pathlib import Path

import cv2
import numpy as np

from slidefree.imaging.registration.align import TRUSTED, Alignment
from slidefree.imaging.registration.features import Side
from slidefree.imaging.resample import shrunk
from slidefree.imaging.tissue import displayed
from slidefree.imaging.transform import warped
from slidefree.intensity import apply_window, percentile_window
from slidefree.reports.pages import Section, write_page

OVERVIEW_SIDE, DETAIL_SIDE = 1024, 320


def _overlay(fixed: Side, moving: Side, pixels: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    stains = np.dstack([side.density(part).sum(-1) for side, part in zip((fixed, moving), pixels, strict=True)])
    return np.rint(255 * apply_window(stains, percentile_window(stains, (2, 99)))[..., [1, 0, 1]]).astype(np.uint8)


def _checkerboard(a: np.ndarray, b: np.ndarray, squares: int) -> np.ndarray:
    rows, columns = np.indices(a.shape[:2]) * squares // max(a.shape[:2])
    return np.where(((rows + columns) % 2 == 0)[..., None], a, b)


def _views(fixed: Side, moving: Side, alignment: Alignment, step: float, centre: np.ndarray | None) -> list[np.ndarray]:
    """The fixed image, the registered one and their overlay: whole, or a square around a (y, x) share of it."""
    ours = shrunk(fixed.pyramid, step, fill=fixed.tissue.background)
    theirs = warped(moving.pyramid, alignment.transform, step=step, fill=moving.tissue.background)
    shape = np.array([ours.height, ours.width])
    size = shape if centre is None else np.minimum(shape, DETAIL_SIDE)
    corner = (0, 0) if centre is None else np.clip(centre * shape - size / 2, 0, shape - size).astype(int).tolist()
    a, b = (view.read(corner[0], corner[1], size[0], size[1]).astype(np.float32) for view in (ours, theirs))
    return [displayed(a, fixed.tissue.modality), displayed(b, moving.tissue.modality), _overlay(fixed, moving, (a, b))]


def trusted_share(alignment: Alignment) -> float:
    return float((alignment.confidence >= TRUSTED).sum() / max(int((alignment.confidence > 0).sum()), 1))


def write_report(path: Path, fixed: Side, moving: Side, alignment: Alignment) -> None:
    transform, confidence = alignment.transform, alignment.confidence
    a, b, overlay = _views(fixed, moving, alignment, max(1.0, max(fixed.shape) / OVERVIEW_SIDE), None)
    shown = cv2.resize(confidence, a.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    colours = cv2.applyColorMap(np.rint(255 * shown).astype(np.uint8), cv2.COLORMAP_VIRIDIS)[..., ::-1]
    facts = {
        "Fixed": f"{Path(fixed.image.source).name} ({fixed.tissue.modality}, {fixed.mpp:g} µm per pixel)",
        "Moving": f"{Path(moving.image.source).name} ({moving.tissue.modality}, {moving.mpp:g} µm per pixel)",
        "Estimated error": f"{alignment.error_um:.2g} µm (median), matched at {alignment.level_mpp:.2g} µm per pixel",
        "Trusted": f"{trusted_share(alignment):.0%} of the shared tissue",
        "Rotation": f"{transform.rotation_degrees:.1f}°{', mirrored' * transform.mirrored}",
        "Size of the moving tissue": f"{transform.scale * moving.mpp / fixed.mpp:.1%} of the fixed",
    }
    pictures = {
        "Fixed": a,
        "Moving, registered": b,
        "Overlay: fixed in green, moving in magenta": overlay,
        "Checkerboard: structures should run on across the squares": _checkerboard(a, b, 8),
        "Confidence, from 0 (purple) to 1 (yellow)": np.where(shown[..., None] > 0, colours, 0).astype(np.uint8),
    }
    sections = [Section("Overview", facts=facts, pictures=pictures)]
    places = np.argwhere(confidence > 0)
    places = places[np.argsort(confidence[confidence > 0], kind="stable")]
    for title, place in (("A typical place", len(places) // 2), ("One of the least certain places", len(places) // 20)):
        views = _views(
            fixed, moving, alignment, alignment.level_mpp / fixed.mpp, (places[place] + 0.5) / confidence.shape
        )
        sections.append(
            Section(title, pictures=dict(zip(("Fixed", "Moving, registered", "Overlay"), views, strict=True)))
        )
    write_page(path, "Registration", sections)
