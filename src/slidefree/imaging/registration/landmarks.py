"""A start for registration from points that the user matched."""

from pathlib import Path

import numpy as np

from slidefree.errors import InputError
from slidefree.imaging.image import Image
from slidefree.imaging.registration.fitting import affine_through
from slidefree.tables import read_table

COLUMNS = "fixed_x", "fixed_y", "moving_x", "moving_y"


def landmark_affine(table: Path, fixed: Image, moving: Image) -> np.ndarray:
    """The (2, 3) map through a table's points, which are in pixels as QuPath shows them."""
    rows = read_table(table, COLUMNS)
    points = np.array([[row.number(column) for column in COLUMNS] for row in rows]) + np.array(
        [*fixed.origin, *moving.origin]
    )
    for row, point in zip(rows, points, strict=True):
        if (point < 0).any() or (point > (fixed.width, fixed.height, moving.width, moving.height)).any():
            raise row.error("the point lies outside its image. Give pixels, not µm, and check which image is fixed.")
    for side in (points[:, :2], points[:, 2:]):
        spread = np.linalg.svd(side - side.mean(0), compute_uv=False)
        if len(rows) < 3 or spread[1] <= 0.02 * spread[0]:
            raise InputError(f"{table}: needs three or more points that do not lie on one line. Add some.")
    return affine_through(points[:, :2], points[:, 2:])
