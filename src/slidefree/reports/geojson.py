"""Tiles as GeoJSON that QuPath 0.4 and later overlays on the slide."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np


def write_tiles(
    path: Path,
    corners: np.ndarray,
    extent: int,
    colours: np.ndarray,
    measurements: Mapping[str, np.ndarray],
    classes: Sequence[str] | None = None,
) -> None:
    """Squares from (N, 2) top-left corners, in level-0 pixels counted from the scanned area's corner as QuPath does."""
    rings = corners[:, None] + extent * np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
    values = np.column_stack(list(measurements.values())).astype(float).round(5)
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {
                "objectType": "tile",
                "measurements": dict(zip(measurements, own, strict=True)),
                **({"classification": {"name": classes[i], "color": colour}} if classes else {"color": colour}),
            },
        }
        for i, (ring, colour, own) in enumerate(zip(rings.tolist(), colours.tolist(), values.tolist(), strict=True))
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":")), "utf-8")
