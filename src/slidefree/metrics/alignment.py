"""How well the embeddings of two modalities line up. Row i of both (N, D) arrays shows the same place."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize

from slidefree.sampling import spread

MAX_PROBE_PAIRS = 2000


def partner_ranks(queries: np.ndarray, gallery: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By cosine: each query's partner's rank from 1, and its best match. A tie counts against the partner."""
    queries, gallery = normalize(queries), normalize(gallery)
    ranks, best = [], []
    for start in range(0, len(queries), 1024):
        similarity = queries[start : start + 1024] @ gallery.T
        ranks.append((similarity >= similarity.diagonal(start)[:, None]).sum(1))
        best.append(similarity.argmax(1))
    return np.concatenate(ranks), np.concatenate(best)


def domain_accuracy(he: np.ndarray, sim: np.ndarray) -> float:
    """The cross-validated accuracy of a fresh linear probe that tells the modalities apart. 0.5 is perfect mixing."""
    chosen = spread(len(he), MAX_PROBE_PAIRS)
    features, labels = np.concatenate([he[chosen], sim[chosen]]), np.repeat([0, 1], len(chosen))
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    # A pair stays in one fold: with its near twin in training under the other label, a tile would score below chance.
    folds = GroupKFold(min(5, len(chosen)))
    return float(np.mean(cross_val_predict(probe, features, labels, groups=np.tile(chosen, 2), cv=folds) == labels))


def alignment_scores(he: np.ndarray, sim: np.ndarray) -> dict[str, float]:
    """Recall is for slide-free queries in a gallery of all the H&E tiles, so it falls as `pairs` grows."""
    ranks, back = partner_ranks(sim, he)[0], partner_ranks(he, sim)[0]
    return {
        "recall_at_1": float(np.mean(ranks <= 1)),
        "recall_at_5": float(np.mean(ranks <= 5)),
        "reverse_recall_at_1": float(np.mean(back <= 1)),
        "domain_accuracy": domain_accuracy(he, sim),
        "pairs": len(he),
    }
