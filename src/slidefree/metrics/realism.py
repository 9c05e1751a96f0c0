"""Distances between two sets of (N, D) image features, by torch-fidelity's conventions."""

import numpy as np

KERNEL_SUBSETS, KERNEL_SUBSET_SIZE, KERNEL_SEED = 100, 1000, 2020


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """|m_a - m_b|^2 + tr S_a + tr S_b - 2 tr sqrt(S_a S_b), with covariances over N - 1."""
    means = [side.mean(0, np.float64) for side in (a, b)]
    # With S = R^T R, the last trace is the sum of the singular values of R_a R_b^T. That needs no square root of a
    # singular matrix, and with few images it is small.
    roots = [(side - mean) / np.sqrt(len(side) - 1) for side, mean in zip((a, b), means, strict=True)]
    ra, rb = (np.asarray(np.linalg.qr(root, "r")) if len(root) > root.shape[1] else root for root in roots)
    shared = np.linalg.svdvals(ra @ rb.T).sum()
    return float(max(0, np.square(means[0] - means[1]).sum() + np.square(ra).sum() + np.square(rb).sum() - 2 * shared))


def kernel_distance(a: np.ndarray, b: np.ndarray) -> tuple[float, float]:
    """The mean and deviation, over subsets, of the unbiased squared MMD under the kernel (x . y / D + 1)^3."""
    size, rng = min(KERNEL_SUBSET_SIZE, len(a), len(b)), np.random.RandomState(KERNEL_SEED)

    def kernel_mean(x: np.ndarray, y: np.ndarray) -> float:
        kernel = x @ y.T / x.shape[1] + 1
        kernel *= kernel * kernel
        return float((kernel.sum() - kernel.trace()) / (size * (size - 1)) if x is y else kernel.mean())

    estimates = []
    for _ in range(1 if len(a) == len(b) == size else KERNEL_SUBSETS):  # Subsets of everything are all the same.
        x, y = (side[rng.choice(len(side), size, replace=False)].astype(np.float64) for side in (a, b))
        estimates.append(kernel_mean(x, x) + kernel_mean(y, y) - 2 * kernel_mean(x, y))
    return float(np.mean(estimates)), float(np.std(estimates))
