"""The record that every output carries: what was asked, and of which inputs."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from slidefree import __version__

Record = dict[str, Any]
FORMAT_VERSION = 1


def fingerprint(files: Iterable[Path]) -> str:
    """A digest that changes whenever one of the files, or a file in one of the folders, is written.

    It reads no pixels, so a rerun over terabytes starts at once. The change time is included because a copy can
    keep a file's size and modification time.
    """
    digest = hashlib.sha256()
    for root in files:
        for file in sorted(root.rglob("*")) if root.is_dir() else [root]:
            stat = file.stat()
            digest.update(repr((file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()


def make_record(
    command: str, *, inputs: Iterable[Path] = (), model_sha256: str | None = None, **settings: Any
) -> Record:
    """Everything that decides an output. What a run finds out on the way is added under `results`."""
    record = {
        "software": "slidefree",
        "version": __version__,
        "format_version": FORMAT_VERSION,
        "command": command,
        "inputs": fingerprint(inputs),
        "model_sha256": model_sha256,
        "settings": settings,
    }
    return dict(json.loads(json.dumps(record)))  # As it will read back: tuples become lists.


def parse_record(text: object) -> Record | None:
    """The record in an output's metadata, or None if other software wrote it."""
    try:
        record = json.loads(str(text))
    except ValueError:
        return None
    return record if isinstance(record, dict) and record.get("software") == "slidefree" else None


def is_current(stored: Record | None, request: Record) -> bool:
    """Whether an existing output already answers the request."""
    return stored is not None and all(stored.get(key) == value for key, value in request.items())
