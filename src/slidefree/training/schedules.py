"""Schedules as functions of progress from 0 to 1. They hold no state, so a resumed run cannot drift."""

import math


def linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(progress, 1.0)


def cosine(start: float, end: float, progress: float) -> float:
    return linear(start, end, (1 - math.cos(math.pi * progress)) / 2)


def warm_cosine(peak: float, end: float, step: int, steps: int, warmup: float) -> float:
    """Linear from zero over the first `warmup` share of the steps, then a cosine down to `end`."""
    rising = round(warmup * steps)
    return peak * (step + 1) / rising if step < rising else cosine(peak, end, (step - rising) / (steps - rising))
