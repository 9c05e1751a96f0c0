import itertools
import json

import h5py
import numpy as np
import pytest
import scipy.spatial
import scipy.stats
import tifffile
import torch
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors

import slidefree
from slidefree import AttentionMilConfig
from slidefree.analysis.cohort import load_cohort
from slidefree.analysis.folds import Fold
from slidefree.analysis.mil import Case, MilSettings, train_members
from slidefree.analysis.prototypes import map_em, matched, medoids
from slidefree.inference.features import read_features
from tests.support import he_scene, read_csv, save_bag, tiny_encoder


@pytest.mark.parametrize("steps", [1, 3])
def test_map_em_follows_the_formulas(steps):
    rng, tau, epsilon = np.random.default_rng(0), 2.0, 0.7
    x, m = rng.normal(size=(30, 4)), rng.normal(size=(3, 4))
    pi, mu, sigma = np.full(3, 1 / 3), m.copy(), np.full((3, 4), epsilon)
    for _ in range(steps):
        q = np.array([pi[c] * scipy.stats.multivariate_normal(mu[c], np.diag(sigma[c])).pdf(x) for c in range(3)])
        q /= q.sum(0)
        for c, own in enumerate(q):
            pi[c], mu[c] = (own.sum() + tau) / (30 + 3 * tau), (own @ x + tau * m[c]) / (own.sum() + tau)
            sigma[c] = (own @ x**2 + tau * (epsilon + m[c] ** 2)) / (own.sum() + tau) - mu[c] ** 2

    mixture = map_em(x, m, steps=steps, tau=tau, epsilon=epsilon)

    np.testing.assert_allclose(mixture.embedding, np.concatenate([pi, mu.ravel(), sigma.ravel()]), rtol=1e-5)
    assert (mixture.assignments == q.argmax(0)).all()


def test_without_its_prior_map_em_is_scikit_learns_em():
    x, m = np.random.default_rng(0).normal(size=(200, 3)), np.eye(3)
    start = {"weights_init": [1 / 3] * 3, "means_init": m, "precisions_init": np.ones((3, 3))}
    theirs = GaussianMixture(3, covariance_type="diag", reg_covar=0, tol=1e9, **start).fit(x)

    np.testing.assert_allclose(map_em(x, m, steps=theirs.n_iter_, tau=0).variances, theirs.covariances_)


def test_medoids_of_clear_groups_are_the_best_possible():
    points = np.random.default_rng(0).normal(size=(18, 2)) + 20 * np.eye(3, 2).repeat([9, 6, 3], 0)
    distances = scipy.spatial.distance.cdist(points, points)

    best = min(itertools.combinations(range(18), 3), key=lambda chosen: distances[list(chosen)].min(0).sum())

    assert medoids(points, 3, 0).tolist() == list(best)


def test_prototypes_are_matched_across_a_modality_gap():
    rng = np.random.default_rng(0)
    centres, gap, order = 5 * rng.normal(size=(6, 12)), 40 * rng.normal(size=12), rng.permutation(6)
    he, sim, unrelated = (
        c.repeat(50, 0) + rng.normal(size=(300, 12)) for c in (centres, centres + gap, centres[:, ::-1])
    )

    ordered, scores = matched([centres, centres[order] + gap], [he, sim])

    np.testing.assert_allclose(ordered, centres + gap)
    assert scores["agreement"] == 1 and scores["agreement_by_chance"] == pytest.approx(1 / 6)
    assert matched([centres, centres[:, ::-1]], [he, unrelated])[1]["agreement"] < 0.9


def test_a_tiles_layout_decides_neither_its_cluster_nor_its_class(tmp_path):
    tiny_encoder(layout_side=2, layout_size=8).save_pretrained(tmp_path / "model")
    tifffile.imwrite(tmp_path / "a.tif", he_scene((256, 256)))
    slidefree.embed(tmp_path / "a.tif", model=tmp_path / "model", out=tmp_path / "features", mpp=0.5, tile_size=32)
    with h5py.File(tmp_path / "features/a.h5", "r+") as file:
        side, tissue = np.random.default_rng(0).integers(2, size=(2, len(file["coords"]), 1))
        file["features"][:] = np.hstack([99 * side.repeat(8, 1), tissue.repeat(24, 1)])

    (bag,) = load_cohort(tmp_path / "features").bags
    everyone, features = frozenset("a"), torch.from_numpy(bag.read())[None]

    slidefree.cluster(tmp_path / "features", out=tmp_path / "out", prototypes=2)
    classifier = train_members(
        AttentionMilConfig(feature_size=32), [Case(bag, 0, "a")], [Fold(everyone, frozenset(), everyone)], MilSettings()
    )

    with h5py.File(tmp_path / "out/clusters.h5") as file:
        assert adjusted_rand_score(tissue[:, 0], file["he/slides/a/clusters"][:]) == 1
    torch.testing.assert_close(classifier(features * (torch.arange(32) >= 8)).evidence, classifier(features).evidence)


def test_planted_tissue_classes_are_recovered_in_every_output(tmp_path):
    rng = np.random.default_rng(0)
    centres, truth = 4 * rng.normal(size=(4, 10)), rng.choice(4, (5, 60), p=[0.5, 0.3, 0.15, 0.05])
    for slide, own in enumerate(truth):
        save_bag(tmp_path / f"features/a.{slide}.h5", centres[own] + rng.normal(size=(60, 10)))

    slidefree.cluster(tmp_path / "features", out=tmp_path / "out", prototypes=4)

    with h5py.File(tmp_path / "out/clusters.h5") as file:
        found = np.array([file[f"he/slides/a.{slide}/clusters"] for slide in range(5)])
        assert file["he/slides/a.0/embedding"].shape == (4 * (1 + 2 * 10),)
    tiles = json.loads((tmp_path / "out/maps/he/a.3.geojson").read_text())["features"]
    assert adjusted_rand_score(truth.ravel(), found.ravel()) == 1
    assert [tile["properties"]["classification"]["name"] for tile in tiles] == [f"Cluster {c + 1}" for c in truth[3]]
    assert float(read_csv(tmp_path / "out/proportions.csv")[2]["cluster_1"]) == np.mean(truth[2] == 0)


def test_both_modalities_are_clustered_in_one_report(embedded, tmp_path, cli, browser):
    assert cli("cluster", embedded / "he", embedded / "sim", "--out", tmp_path, "--prototypes", 3)[0] == 0

    agreement = json.loads((tmp_path / "metrics.json").read_text())["agreement"]
    with browser(tmp_path / "report.html") as page:
        assert f"{agreement:.0%} of tiles keep their cluster" in page.inner_text("body")
        assert page.locator("summary", has_text="C001a").count() == 2


@pytest.mark.parametrize("resident", [True, False])
def test_search_is_exact(planted, resident):
    slides = [read_features(path) for path in sorted((planted / "features").iterdir())]
    query = np.random.default_rng(0).normal(size=(1, 16))
    neighbours = NearestNeighbors(metric="cosine").fit(np.concatenate([slide.features for slide in slides]))
    (distances,), (rows,) = neighbours.kneighbors(query, 50)

    hits = slidefree.TileIndex(planted / "features", resident=resident).search(query, 50)

    assert [(hit.file.name, hit.row) for hit in hits] == [(f"s{row // 40:02}", row % 40) for row in rows]
    assert [hit.similarity for hit in hits] == pytest.approx(1 - distances, abs=1e-5)


def test_a_region_finds_itself_from_its_slide_its_features_or_a_cut_out(simulated, embedded, encoder, tmp_path, cli):
    both, place = [embedded / "he", embedded / "sim"], {"slide": "C002a", "x": 128, "y": 64}
    options = {"in_": both, "model": encoder, "region": "128, 64, 64, 64", "among": "all"}
    cut = slidefree.open_image(simulated / "slides/he/C002a.ome.tif").read(64, 128, 64, 64)
    tifffile.imwrite(tmp_path / "tile.tif", cut)

    for query in (simulated / "slides/sim/C002a.ome.tif", embedded / "sim/C002a.h5"):
        best = slidefree.search(query, **options)[0]
        assert best.items() >= (place | {"modality": "fluorescence"}).items() and best["similarity"] > 0.9999
    output = cli("search", tmp_path / "tile.tif", "--in", both[0], "--model", encoder, "--mpp=0.5", "--json")[1]
    assert json.loads(output)["rows"][0].items() >= place.items()
    with pytest.raises(slidefree.InputError, match="holds none of the query's"):
        slidefree.search(embedded / "sim/C002a.h5", **options | {"region": "9000,0,64,64"})


def test_a_slide_free_query_shows_h_and_e_tiles(simulated, embedded, tmp_path, browser):
    rows = slidefree.search(embedded / "sim/C001a.h5", in_=[embedded / "he", embedded / "sim"], out=tmp_path, top=3)

    real = slidefree.open_image(simulated / f"slides/he/{rows[0]['slide']}.ome.tif").read(
        rows[0]["y"], rows[0]["x"], 64, 64
    )
    shown = slidefree.open_image(tmp_path / "figures/match-1.png").plane()[1::3, 1::3]
    assert {row["modality"] for row in rows} == {"he"} and np.abs(shown - real.astype(int)).mean() < 3
    with browser(tmp_path / "report.html") as page:
        assert page.locator("img").count() == 4
