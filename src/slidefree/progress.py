"""Notes and progress bars, all on standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


def note(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


@contextmanager
def progress(description: str | None, total: int, unit: str, *, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Show a bar with the time left, unless it has no description. Yields the function that advances it."""
    interval_s = 0.2 if sys.stderr.isatty() else 30  # A log file gets a line now and then, not thousands.
    with tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        file=sys.stderr,
        mininterval=interval_s,
        disable=description is None,
    ) as bar:
        yield bar.update


def counted[Item](items: Iterable[Item], advance: Callable[[int], object], each: int = 1) -> Iterator[Item]:
    for item in items:
        advance(each)
        yield item
