"""The errors that users can act on. Anything else is a bug and keeps its traceback."""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType


class InputError(ValueError):
    """Bad input. The message names the file, the cause and the remedy."""


class BatchError(InputError):
    """Some inputs of a batch failed. The others were finished and are kept."""

    def __init__(self, failures: Mapping[str, str], total: int) -> None:
        self.failures = dict(failures)
        listing = "".join(f"\n  {message}" for message in self.failures.values())
        super().__init__(f"{len(failures)} of {total} inputs failed:{listing}")


class TrainingError(InputError):
    """A run diverged or collapsed. Its last good checkpoint is kept."""


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Blame the file for whatever a decoder raises: codecs share no exception type."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{source}: cannot be read ({type(error).__name__}: {error}). "
            "The file may be damaged or cut short; copy or export it again."
        ) from error


def require(module: str, *, package: str, purpose: str) -> ModuleType:
    """Import a library that a minimal environment may lack."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which did not load ({error}). Run: pip install {package}"
        ) from error


def check_positive(**options: float | None) -> None:
    """Refuse a zero, negative or non-finite option, under its command-line name."""
    for name, value in options.items():
        if value is not None and not 0 < value < float("inf"):
            raise InputError(f"--{name.replace('_', '-')} is {value}; give a number above zero.")


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed is {seed}; give a whole number from 0 to {2**32 - 1}.")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"--{name} is {value!r}; choose one of {', '.join(choices)}.")


def check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"--{name} is {value}; give a share from 0 to 1.")
