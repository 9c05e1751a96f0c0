"""Commands that take many images."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from slidefree.errors import BatchError, InputError
from slidefree.imaging import ImageSource, image_id
from slidefree.imaging.readers import images_in, is_zarr
from slidefree.progress import note


def name_inputs(sources: Sequence[ImageSource], *, expand_folders: bool) -> dict[str, ImageSource]:
    """Each input under its id. Two files that would share an output are refused before any work."""
    named: dict[str, ImageSource] = {}
    taken: dict[str, Path] = {}
    for number, source in enumerate(sources):
        if not isinstance(source, str | os.PathLike):
            named[f"array{number}" if len(sources) > 1 else "array"] = source
            continue
        path = Path(source)
        files = images_in(path) if expand_folders and path.is_dir() and not is_zarr(path) else [path]
        for file in files or [path]:
            # Case is ignored, as the file systems of Windows and macOS do.
            first = taken.setdefault(image_id(file).casefold(), file)
            if first.resolve() != file.resolve():
                raise InputError(f"{first} and {file} share the id {image_id(file)!r}. Rename one, or run them apart.")
            named[image_id(first)] = first
    return named


def run_each[Result](inputs: dict[str, ImageSource], work: Callable[[str, ImageSource], Result]) -> list[Result]:
    """Do every input, going on past bad ones, which are then raised together."""
    results, failures = [], {}
    for name, source in inputs.items():
        try:
            results.append(work(name, source))
        except InputError as error:
            if len(inputs) == 1:
                raise
            note(f"{name}: failed; going on.")
            failures[name] = str(error)
    if failures:
        raise BatchError(failures, len(inputs))
    return results
