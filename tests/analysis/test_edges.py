import h5py
import numpy as np
import pytest
import tifffile
from sklearn.metrics import adjusted_rand_score

import slidefree
from slidefree.analysis.edges import fit_glass, without_glass
from slidefree.inference.features import open_features
from tests.support import save_bag


def save_strip(path, features, tissue):
    with h5py.File(save_bag(path, features.astype(np.float32)), "r+") as file:
        file["tissue"] = tissue
    return open_features(path)


def test_embed_stores_each_tiles_share_of_tissue(tmp_path, encoder):
    image = np.full((768, 1024, 3), 245, np.uint8)
    image[:, :896] = (200, 110, 170)
    image[64:192, 64:192] = image[400:, 256:640] = 245  # A lumen, and a bay that is open to the border.
    tifffile.imwrite(tmp_path / "a.tif", image)

    slidefree.embed(tmp_path / "a.tif", model=encoder, out=tmp_path / "out", mpp=0.5, min_tissue=0)

    shares = open_features(tmp_path / "out/a.h5").tissue.reshape(3, 4)
    drawn = np.array([[1, 1, 1, 0.5], [1, 0.56, 0.78, 0.5], [1, 0, 0.5, 0.5]])
    assert shares == pytest.approx(drawn, abs=2 * 8 / 256)  # The mask has 8 px to a pixel, on two sides of a corner.


def test_one_tissue_has_one_feature_vector_whatever_glass_its_tiles_hold(tmp_path):
    rng, tissue = np.random.default_rng(0), np.array([1, 1, 0.9, 0.6, 0.3, 0.1, 1, 0])
    whole, glass, rim = rng.normal(size=(3, 5))
    features = np.outer(tissue, whole) + np.outer(1 - tissue, glass) + np.outer(tissue * (1 - tissue), rim)
    file = save_strip(tmp_path / "a.h5", features, tissue)

    mended = without_glass(file, file.read(), fit_glass([(file, file.read())]))

    np.testing.assert_allclose(mended, [*[whole] * 7, glass], atol=1e-5)


def test_edge_tiles_join_the_cluster_of_their_tissue(tmp_path, cli):
    rng = np.random.default_rng(0)
    kinds, glass, truth = rng.normal(size=(3, 12)), 6 * rng.normal(size=12), np.arange(6).repeat(64) % 3
    for slide, own in enumerate(truth.reshape(6, 64)):
        tissue = np.pad(np.ones((6, 6)), 1).ravel().clip(rng.uniform(0.1, 0.9, 64))
        features = tissue[:, None] * kinds[own] + np.outer(1 - tissue, glass) + 0.1 * rng.normal(size=(64, 12))
        save_strip(tmp_path / f"features/{slide}.h5", features, tissue)

    def agreement(*options):
        assert cli("cluster", tmp_path / "features", "--out", tmp_path / "out", "--prototypes", 3, *options)[0] == 0
        with h5py.File(tmp_path / "out/clusters.h5") as file:
            return adjusted_rand_score(truth, np.ravel([file[f"he/slides/{slide}/clusters"] for slide in range(6)]))

    assert agreement() == 1
    assert agreement("--no-fill-edges") < 0.2


@pytest.mark.parametrize("tissue", [[0.4], [0.4, 0.4, 0.4], [1, 1, 0.2], [0, 0, 0.5]])
def test_too_few_edge_tiles_to_learn_from_stay_in_range(tmp_path, tissue):
    features = np.random.default_rng(0).normal(size=(len(tissue), 6))
    file = save_strip(tmp_path / "a.h5", features, np.array(tissue, np.float32))

    mended = without_glass(file, file.read(), fit_glass([(file, file.read())]))

    assert np.abs(mended).max() < 3 * np.abs(features).max()
