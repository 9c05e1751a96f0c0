"""Subsets that need no seed."""

import numpy as np


def spread(total: int, count: int) -> np.ndarray:
    """At most `count` indices below `total`, evenly spaced from the first to the last."""
    return np.linspace(0, total - 1, min(count, total)).astype(int)
