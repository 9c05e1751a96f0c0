import numpy as np
import pytest


@pytest.fixture(scope="session")
def balls():
    """Label volumes of balls, from (z, y, x, radius) in µm."""

    def draw(spheres, shape, spacing):
        z, y, x = np.ogrid[tuple(map(slice, shape))]
        reach = [
            np.sqrt((z * spacing[0] - c) ** 2 + (y * spacing[1] - b) ** 2 + (x * spacing[2] - a) ** 2) - radius
            for c, b, a, radius in spheres
        ]
        return ((np.argmin(reach, 0) + 1) * (np.min(reach, 0) <= 0)).astype(np.uint8)

    return draw
