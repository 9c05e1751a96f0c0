"""Tissue clusters after PANTHER (Song et al., 2024): a cohort's prototypes, and a mixture fitted to each slide."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.metrics import pairwise_distances, pairwise_distances_argmin
from sklearn.preprocessing import normalize

from slidefree.analysis.cohort import Bag, streamed
from slidefree.analysis.edges import at_edge, fit_glass, without_glass
from slidefree.errors import InputError
from slidefree.inference.features import FeatureFile

SAMPLE_BYTES = 1 << 28  # Of the tiles that the prototypes are fitted on.
MAX_MEMBERS, VARIANCE_FLOOR = 2000, 1e-6


@dataclass(frozen=True)
class TissueFeatures:
    """What some slides' tiles say of their tissue.

    That leaves out the layout, which would sort tiles by the side that a gland is on, and perhaps the glass.
    """

    bags: Sequence[Bag]
    glass: np.ndarray | None = None

    def filled(self) -> "TissueFeatures":
        return replace(self, glass=fit_glass(self)) if any(at_edge(bag.file).any() for bag in self.bags) else self

    def __iter__(self) -> Iterator[tuple[FeatureFile, np.ndarray]]:
        for bag, features in zip(self.bags, streamed(self.bags), strict=True):
            own = features[:, bag.file.layout_size :]
            yield bag.file, own if self.glass is None else without_glass(bag.file, own, self.glass)


@dataclass(frozen=True)
class Sample:
    features: np.ndarray  # (N, D)
    origins: list[tuple[FeatureFile, int]]  # Each one's slide, and its row there.


def sample_cohort(slides: TissueFeatures, seed: int) -> Sample:
    """An equal quota of tiles from every slide, or all of a slide that has fewer."""
    bags, rng, parts, origins = slides.bags, np.random.default_rng(seed), [], []
    quota = max(1, SAMPLE_BYTES // (4 * bags[0].file.kind.width * len(bags)))
    for file, features in slides:
        rows = np.sort(rng.permutation(len(features))[:quota])
        parts.append(features[rows])
        origins += [(file, row) for row in rows.tolist()]
    return Sample(np.concatenate(parts), origins)


def fit_prototypes(sample: Sample, count: int, seed: int) -> np.ndarray:
    """(C, D) k-means centres, the commonest first."""
    if (distinct := len(np.unique(sample.features.sum(1, np.float64)))) < count:
        folder = sample.origins[0][0].path.parent
        raise InputError(f"{folder}: has {distinct} different tiles, too few for {count} clusters. Lower --prototypes.")
    fitted = KMeans(count, n_init=5, max_iter=50, random_state=seed).fit(sample.features)
    return np.asarray(fitted.cluster_centers_[np.argsort(-np.bincount(fitted.labels_, minlength=count), kind="stable")])


@dataclass(frozen=True)
class Mixture:
    weights: np.ndarray  # (C,)
    means: np.ndarray  # (C, D)
    variances: np.ndarray  # (C, D)
    assignments: np.ndarray  # (N,) each tile's likeliest component, in the last E-step.

    @property
    def embedding(self) -> np.ndarray:
        """The slide as one vector of length C (1 + 2 D)."""
        return np.concatenate([self.weights, self.means.ravel(), self.variances.ravel()]).astype(np.float32)


def map_em(
    features: np.ndarray, prototypes: np.ndarray, *, steps: int = 1, tau: float = 1.0, epsilon: float = 1.0
) -> Mixture:
    """A diagonal Gaussian mixture, in which each prototype counts as `tau` tiles of variance `epsilon`.

    scikit-learn's mixtures have no such prior, and without it a cluster that a slide lacks would drift away.
    """
    x, prior = features.astype(np.float64), prototypes.astype(np.float64)
    squares, count = x * x, len(prior)
    weights, means, variances = np.full(count, 1 / count), prior, np.full_like(prior, epsilon)
    for _ in range(steps):
        distances = squares @ (1 / variances).T - 2 * x @ (means / variances).T + (means**2 / variances).sum(1)
        shares = softmax(np.log(weights) - (distances + np.log(variances).sum(1)) / 2, axis=1)
        mass = shares.sum(0)[:, None] + tau
        weights, means = mass[:, 0] / mass.sum(), (shares.T @ x + tau * prior) / mass
        variances = ((shares.T @ squares + tau * (epsilon + prior**2)) / mass - means**2).clip(VARIANCE_FLOOR)
    return Mixture(weights, means, variances, shares.argmax(1))


def medoids(points: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Indices of the members that stand best for all, by summed distance. Those that stand for most come first."""
    pool = np.random.default_rng(seed).permutation(len(points))[:MAX_MEMBERS]
    if len(pool) <= count:
        return pool
    distances = pairwise_distances(points[pool])
    chosen = kmeans_plusplus(points[pool], count, random_state=seed)[1]
    for _ in range(100):
        nearest = distances[chosen].argmin(0)
        groups = [np.flatnonzero(nearest == i) for i in np.unique(nearest)]
        groups.sort(key=len, reverse=True)
        before, chosen = chosen, np.array([g[distances[np.ix_(g, g)].sum(1).argmin()] for g in groups])
        if set(before) == set(chosen):
            break
    return np.asarray(pool[chosen])


def matched(
    prototypes: Sequence[np.ndarray], samples: Sequence[np.ndarray]
) -> tuple[np.ndarray, dict[str, float | list[float]]]:
    """The second modality's prototypes in the order of the first's, and how well the two agree.

    Each side is taken from its own mean, so that what sets the modalities apart as a whole does not count.
    `agreement` is the share of tiles that keep their cluster under the other modality's prototypes.
    """
    centres = [sample.mean(0) for sample in samples]
    sides = [own - centre for own, centre in zip(prototypes, centres, strict=True)]
    cosines = normalize(sides[0]) @ normalize(sides[1]).T
    order = linear_sum_assignment(cosines, maximize=True)[1]
    sides[1], kept, chance = sides[1][order], [], []
    for sample, centre in zip(samples, centres, strict=True):
        a, b = (pairwise_distances_argmin(sample - centre, side) for side in sides)
        kept.append(np.mean(a == b))
        chance.append(np.bincount(a, minlength=len(order)) @ np.bincount(b, minlength=len(order)) / len(a) ** 2)
    scores: dict[str, float | list[float]] = {
        "agreement": float(np.mean(kept)),
        "agreement_by_chance": float(np.mean(chance)),
        "matched_cosines": cosines[np.arange(len(order)), order].tolist(),
    }
    return prototypes[1][order], scores
