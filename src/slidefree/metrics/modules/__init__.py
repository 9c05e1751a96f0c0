"""Our metrics as modules of the `evaluate` library. Each only declares its inputs and calls one function."""

from pathlib import Path

from slidefree.errors import check_choice


def metric_path(name: str) -> str:
    """What `evaluate.load` takes, with no network, for "alignment", "classification", "nuclei" or "realism"."""
    here = Path(__file__).parent
    check_choice("metric", name, tuple(sorted(file.stem for file in here.glob("*/[a-z]*.py"))))
    return str(here / name)
