"""Results that are slow to build and safe to delete."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from slidefree import __version__
from slidefree.outputs import staged_file, writing


def cache_folder() -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("SLIDEFREE_CACHE") or Path(HF_HOME) / "slidefree")


def cached(kind: str, key: object, build: Callable[[Path], object], *, keep: int) -> Path:
    """The folder that `build` fills, built only if there is none for `key`. The `keep` last used of a kind stay."""
    entry = cache_folder() / kind / hashlib.sha256(repr((__version__, key)).encode()).hexdigest()[:32]
    if not entry.is_dir():
        with writing(entry), FileLock(entry.parent / ".lock"):  # Another run may be building the same.
            if not entry.is_dir():
                with staged_file(entry) as staged:
                    staged.mkdir()
                    build(staged)
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(entry)
        for old in sorted(entry.parent.glob("[0-9a-f]*"), key=os.path.getmtime)[:-keep]:
            shutil.rmtree(old)
    return entry
