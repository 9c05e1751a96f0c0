"""Recipes: frozen dataclasses that load from a file, and whose every field can be set from text."""

import difflib
import math
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import yaml

from slidefree.errors import InputError, check_choice, check_positive

BOOLEANS = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}


@dataclass(frozen=True, kw_only=True)
class LoopSettings:
    """What the loop itself reads. A run can resume with other values for all but the first two."""

    seed: int = 0
    accumulation: int = 1  # Batches per optimiser step.
    precision: str = "auto"
    gradient_checkpointing: bool = False
    checkpoint_every: int = 1000  # Steps.
    validate_every: int = 1000
    log_every: int = 10
    trackers: tuple[str, ...] = ()  # Accelerate's, such as tensorboard or wandb, beside the local log.

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        check_positive(
            **{
                name: getattr(self, name)
                for name in ("accumulation", "checkpoint_every", "validate_every", "log_every")
            }
        )
        for name, value in asdict(self).items():
            numbers = [
                item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, int | float)
            ]
            if not all(0 <= number < math.inf for number in numbers):
                raise InputError(f"--{name.replace('_', '-')} is {value}; give 0 or more.")

    def essence(self) -> dict[str, Any]:
        """The fields that decide what is learnt."""
        free = {field.name for field in fields(LoopSettings)} - {"seed", "accumulation"}
        return {name: value for name, value in asdict(self).items() if name not in free}


def _typed(value: Any, kind: Any) -> Any:
    """`value`, which may be text, as the annotated type. Raises ValueError or KeyError if it is none."""
    arguments = typing.get_args(kind)
    if isinstance(kind, types.UnionType):
        return None if value is None or str(value).casefold() in ("", "none", "null") else _typed(value, arguments[0])
    if typing.get_origin(kind) is tuple:
        items = re.findall(r"[^\s,\[\]()]+", value) if isinstance(value, str) else value
        items = list(items) if isinstance(items, list | tuple) else [items]
        if arguments[-1] is not Ellipsis:
            items = items * len(arguments) if len(items) == 1 else items  # One value stands for all.
            if len(items) != len(arguments):
                raise ValueError
        return tuple(_typed(item, arguments[0]) for item in items)
    if isinstance(value, list | tuple | dict):
        raise ValueError
    if kind is bool:
        return BOOLEANS[str(value).casefold()]
    if kind is int:
        if not float(value).is_integer() or re.fullmatch(r"\d+\.\d{3}", str(value)):  # 1.000 may be a thousand.
            raise ValueError
        return int(float(value))
    return kind(value)


def with_changes[Recipe: LoopSettings](recipe: Recipe, changes: Mapping[str, Any], source: object) -> Recipe:
    kinds, typed = typing.get_type_hints(type(recipe)), {}
    for key, value in changes.items():
        if (name := key.casefold().replace("-", "_")) not in kinds:
            close = difflib.get_close_matches(name, kinds, 1)
            raise InputError(
                f"{source}: there is no setting {key!r}. "
                + (f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(kinds)}.")
            )
        try:
            typed[name] = _typed(value, kinds[name])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{source}: {key} is {value!r}. Write it like {getattr(recipe, name)}.") from None
    return replace(recipe, **typed)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # YAML finds the encoding itself.
            node = yaml.compose(file, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(
            f"{path}: is not valid YAML or JSON ({' '.join(str(error).split())}). Mend that line."
        ) from None
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"{path}: holds no settings. Write one `name: value` per line.")
    names = [str(key.value) for key, _ in node.value]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{path}: sets {twice[0]} twice. Remove one.")
    return dict(yaml.BaseLoader("").construct_document(node))  # Every value stays text until its field types it.


def load_recipe[Recipe: LoopSettings](
    source: str | Path, named: Mapping[str, Recipe], overrides: Mapping[str, Any]
) -> Recipe:
    """A named recipe, or a YAML or JSON file of changes to the one that its `base` names, by default `paper`."""
    if str(source) in named:
        return with_changes(named[str(source)], overrides, "the options")
    if not Path(source).is_file():
        raise InputError(f"--recipe is {str(source)!r}; give one of {', '.join(named)}, or a YAML file.")
    changes = _read_file(Path(source))
    if (base := str(changes.pop("base", "paper"))) not in named:
        raise InputError(f"{source}: base is {base!r}. Choose one of {', '.join(named)}.")
    return with_changes(with_changes(named[base], changes, source), overrides, "the options")
