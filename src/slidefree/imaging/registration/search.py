"""The global search: every rotation, mirror and scale, each with all shifts at once by FFT."""

import math
from collections.abc import Iterator

import cv2
import numpy as np
from scipy import fft

from slidefree.imaging.registration.features import Side, band_pass, blur, directions, levelled, whitening
from slidefree.imaging.resample import pooled_to, shrunk
from slidefree.parallel import map_ahead

SCALES = np.geomspace(0.68, 1.47, 15)  # Beyond what the pixel sizes say: tissue shrinks, and headers err.
RADIUS_CELLS = 36  # The smaller tissue's radius in the search's cells.
MAX_CANVAS = 200  # The larger tissue's diameter in cells, at most.
ANGLES = 90
FINE = 4  # Pixels per cell in the image that directions are measured on.


def _cell_features(side: Side, cell: float, centre: np.ndarray, radius: float) -> np.ndarray:
    """(n, n, 4) features of the square around a circle, in cells of `cell` pixels: two stains and a direction."""
    cells = 2 * math.ceil(radius / cell)
    view = shrunk(side.pyramid, max(1.0, cell / FINE), fill=np.nan)
    zoom = view.width / side.image.width
    (left, top), size = np.rint((centre - cells * cell / 2) * zoom).astype(int), round(cells * cell * zoom)
    density = side.density(view.read(top, left, size, size, fill=np.nan))

    def pooled(planes: np.ndarray) -> np.ndarray:
        return pooled_to(planes, cells, cells)

    offsets = (np.arange(cells) + 0.5 - cells / 2) * cell
    inside = side.tissue_at(np.dstack(np.meshgrid(offsets, offsets)) + centre)
    weight = np.minimum(2 * blur(inside.astype(np.float32), 2), 1)[..., None]
    stains = band_pass(pooled(density), 0.8, 4)
    stains = levelled(stains @ whitening(stains[inside])[:, :2], 0.5, 4) * weight
    tensor = blur(pooled(directions(density)), 0.8)
    direction = tensor[..., :2] / (tensor[..., 2:] + 0.2 * np.median(tensor[inside, 2]) + 1e-12) * weight
    direction -= blur(direction, 10) * weight  # One direction over all the tissue would match at every shift.
    stains = np.dstack([stains, np.zeros((cells, cells, 2 - stains.shape[2]), np.float32)])
    return np.dstack([part / (np.linalg.norm(part) + 1e-12) for part in (stains, direction)])


def _poses(template: Side, canvas: Side) -> Iterator[tuple[float, np.ndarray]]:
    """A score and a (2, 3) map from template to canvas pixels, for the best shift of each pose."""
    (centre, radius), (canvas_centre, canvas_radius) = template.tissue_circle, canvas.tissue_circle
    canvas_cell = max(
        min(radius * template.mpp / canvas.mpp, canvas_radius) / RADIUS_CELLS, 2 * canvas_radius / MAX_CANVAS
    )
    target = _cell_features(canvas, canvas_cell, canvas_centre, canvas_radius)

    def at_scale(scale: float) -> list[tuple[float, np.ndarray]]:
        cell = canvas_cell * canvas.mpp / template.mpp / scale
        features = _cell_features(template, cell, centre, radius)
        side = len(features)
        size = fft.next_fast_len(max(side, len(target)) + min(side, len(target)) // 2)
        first, second, direction = fft.fft2(
            [target[..., 0], target[..., 1], target.view(np.complex64)[..., 1]], (size, size)
        )
        found = []
        for mirror in (1, -1):
            for angle in np.arange(ANGLES) * 2 * np.pi / ANGLES:
                turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * (mirror, 1)
                middle = np.full(2, (side - 1) / 2)
                turned = cv2.warpAffine(features, np.column_stack([turn, middle - turn @ middle]), (side, side))
                turned[..., 3] *= mirror
                # Two real channels ride in one complex one. The stains' sign is unknown, so their match is squared.
                stains, turned_direction = fft.fft2(turned.view(np.complex64).transpose(2, 0, 1), (size, size)).conj()
                matches = [np.abs(fft.ifft2(stains * one)) for one in (first, second) if one[0, 1]]
                score = (
                    np.hypot.reduce(matches or [0])
                    + (fft.ifft2(turned_direction * direction) * np.complex64(np.exp(-2j * angle))).real
                )
                _, best, _, shift = cv2.minMaxLoc(score.astype(np.float32))
                # The shift is circular: take the one that puts the centres nearest.
                offset = (np.add(shift, (side - len(target)) / 2) + size / 2) % size - size / 2
                linear = turn * canvas_cell / cell
                found.append(
                    (
                        best * max(1, side / len(target)),
                        np.column_stack([linear, canvas_centre + offset * canvas_cell - linear @ centre]),
                    )
                )
        return found

    for poses in map_ahead(at_scale, SCALES):
        yield from poses


def candidate_affines(fixed: Side, moving: Side, count: int) -> list[np.ndarray]:
    """The `count` best distinct (2, 3) maps from fixed to moving pixels."""
    (centre, radius), (_, moving_radius) = fixed.tissue_circle, moving.tissue_circle
    if radius * fixed.mpp <= moving_radius * moving.mpp:  # The smaller is turned, which is cheaper.
        poses = list(_poses(fixed, moving))
    else:
        poses = [(score, cv2.invertAffineTransform(affine)) for score, affine in _poses(moving, fixed)]
    rim = np.column_stack([centre + radius * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]]), np.ones(4)]).T
    kept: list[np.ndarray] = []
    for _, affine in sorted(poses, key=lambda pose: -pose[0]):
        apart = 0.15 * radius * math.sqrt(abs(np.linalg.det(affine[:, :2])))
        if all(np.linalg.norm((affine - other) @ rim, axis=0).mean() > apart for other in kept):
            kept.append(affine)
        if len(kept) == count:
            break
    return kept
