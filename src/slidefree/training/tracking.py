"""The local log of a run, as one of Accelerate's trackers."""

import json
import os
from pathlib import Path
from statistics import median
from typing import Any

from accelerate.tracking import GeneralTracker, on_main_process


def read_log(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text("utf-8").splitlines())) if path.exists() else []


def step_seconds(run: Path) -> dict[int, float]:
    """The median time of a step in each stage of a run."""
    log = read_log(run / "log.jsonl")
    return {stage: median(x["seconds"] for x in log if x["stage"] == stage) for stage in {x["stage"] for x in log}}


class JsonLinesTracker(GeneralTracker):
    """One JSON object per line. It needs no library and sends nothing anywhere."""

    name = "jsonl"
    requires_logging_directory = False

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    @property
    def tracker(self) -> Path:
        return self.path

    @on_main_process
    def log(self, values: dict[str, Any], step: int | None = None, **_: Any) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **values}) + "\n")

    @on_main_process
    def rewind(self, step: int) -> None:
        """Forget the steps that a resumed run will take again, and a line that a kill cut short."""
        lines = self.path.read_text("utf-8").splitlines(keepends=True) if self.path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step]
        with self.path.open("ab") as file:
            file.truncate(len("".join(kept).replace("\n", os.linesep).encode()))

    def last(self, prefix: str, **where: Any) -> dict[str, Any]:
        """The latest figures whose names start with `prefix`, among the lines that have the values of `where`."""
        found = (line for line in reversed(read_log(self.path)) if line.items() >= where.items())
        return {name.removeprefix(prefix): value for name, value in next(found, {}).items() if name.startswith(prefix)}
