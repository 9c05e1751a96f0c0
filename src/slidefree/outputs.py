"""Outputs that appear whole or not at all, and never replace a file of the user's."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from slidefree.errors import InputError
from slidefree.provenance import Record, is_current, parse_record

MANIFEST = "slidefree.json"


def check_not_input(out: Path, inputs: Iterable[Path]) -> None:
    for source in inputs:
        if out.resolve() == source.resolve() or (source.is_dir() and source.resolve() in out.resolve().parents):
            raise InputError(f"{out}: this would write into the input {source}. Give --out another path.")


def check_replaceable(path: Path, *, ours: bool) -> None:
    """Refuse a path that holds anything but an earlier output."""
    if ours or not path.exists():
        return
    if any(path.iterdir()) if path.is_dir() else path.stat().st_size:
        raise InputError(f"{path}: exists, and slidefree did not write it. Move it away, or give --out another path.")


@contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(f"{out}: cannot be written ({error}). Free some space, or give --out another path.") from error


@contextmanager
def exclusive(lock_file: Path, out: Path) -> Iterator[None]:
    """Hold the right to write `out`. The system drops the lock if the process dies."""
    lock = FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{out}: another run is writing it. Wait for that run, or give --out another path.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _workspace(out: Path, scratch: Path) -> Iterator[Path]:
    """An empty hidden folder on the file system of `out`, so that finishing is a rename."""
    owned = False
    try:
        with writing(out):
            (scratch / "work").mkdir(parents=True, exist_ok=True)
            with exclusive(scratch / "lock", out):
                owned = True
                shutil.rmtree(scratch / "work")  # What a killed run left.
                (scratch / "work").mkdir()
                yield scratch / "work"
    finally:
        if owned:
            shutil.rmtree(scratch, ignore_errors=True)


def _move(new: Path, target: Path, bin_folder: Path) -> None:
    if target.is_dir() or (new.is_dir() and target.exists()):  # A rename replaces only a file with a file.
        target.replace(bin_folder / f".replaced-{target.name}")
    new.replace(target)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success. Its folder is free for scratch files."""
    with _workspace(path, path.parent / f".{path.name}.partial") as work:
        yield work / path.name
        _move(work / path.name, path, work)


def folder_record(folder: Path) -> Record | None:
    manifest = folder / MANIFEST
    return parse_record(manifest.read_text("utf-8", "replace")) if manifest.is_file() else None


def folder_is_current(folder: Path, request: Record) -> bool:
    stored = folder_record(folder)
    if stored is None or not is_current(stored, request):
        return False
    return all((folder / name).is_file() for name in stored["files"])


def _files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def check_folder(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which one of `names` is taken by something that slidefree did not write."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file. Give --out a folder.")
    stored = folder_record(folder)
    ours = {MANIFEST, *stored["files"]} if stored else set()
    for name in (MANIFEST, *names):
        check_replaceable(folder / name, ours=name in ours)


def check_command(folder: Path, command: str, names: Iterable[str] = ()) -> None:
    """Like `check_folder`, and refuse another command's output. Call it before long work."""
    check_folder(folder, names)
    if (stored := folder_record(folder)) is not None and stored["command"] != command:
        raise InputError(f"{folder}: holds the output of `slidefree {stored['command']}`. Give --out another folder.")


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", "utf-8")


@contextmanager
def staged_folder(folder: Path, record: Record) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` on success, followed by a manifest with `record`.

    The files of an earlier run of the same command are replaced or removed. Other files in `folder` stay.
    """
    check_command(folder, record["command"])
    stored, folder = folder_record(folder), folder.resolve()
    scratch = folder / ".slidefree.partial" if folder.exists() else folder.parent / f".{folder.name}.partial"
    with _workspace(folder, scratch) as work:
        (new := work / "new").mkdir()
        yield new
        names, earlier = _files_in(new), stored["files"] if stored else []
        check_folder(folder, names)
        write_json(new / MANIFEST, {**record, "files": names})
        if not folder.exists():
            new.replace(folder)
            return
        # Until the last rename the manifest claims both sets of files and answers no request,
        # so a kill in between is mended by a rerun.
        claim = {"software": "slidefree", "command": record["command"], "files": sorted({*names, *earlier})}
        (work / MANIFEST).write_text(json.dumps(claim), "utf-8")
        (work / MANIFEST).replace(folder / MANIFEST)
        for name in set(_files_in(folder)).intersection(earlier):
            (folder / name).unlink()
        for name in (*names, MANIFEST):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).replace(folder / name)
