import numpy as np
import pytest

import slidefree
from tests.support import save_bag


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """24 patients with two slides. A low or high slide starts with three tiles of its own kind."""
    folder, rng = tmp_path_factory.mktemp("planted"), np.random.default_rng(0)
    rows = ["slide,label,patient"]
    for slide in range(48):
        features, label = rng.normal(size=(40, 16)).astype(np.float16), slide // 2 % 3
        features[:3, 4 * label : 4 * label + 4] += 4 * bool(label)
        save_bag(folder / f"features/s{slide:02}.h5", features)
        rows.append(f"s{slide:02},{('benign', 'low', 'high')[label]},p{slide // 2}")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="session")
def embedded(tmp_path_factory, four_patients, encoder):
    """The simulated cohort's features, in `he` and `sim`."""
    folder = tmp_path_factory.mktemp("embedded")
    for side in ("he", "sim"):
        slidefree.embed(four_patients / side, model=encoder, out=folder / side, tile_size=64)
    return folder
