"""A training checkpoint: one safetensors file, so that it appears whole and loads without unpickling."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from slidefree.errors import InputError, reading
from slidefree.outputs import staged_file
from slidefree.provenance import FORMAT_VERSION, Record, parse_record

Optimizers = Mapping[str, torch.optim.Optimizer]
# DINOv2's attention weights in transformers 5.17, and from 5.27.
RENAMED = {f"attention.attention.{old}.": f"attention.{old[0]}_proj." for old in ("query", "key", "value")}
RENAMED["attention.output.dense."] = "attention.o_proj."


def _lasting(name: str) -> str:
    """A weight's name, whichever version of transformers gave it."""
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], record: Record) -> None:
    with staged_file(path) as staged:
        save_file({k: v.detach().contiguous() for k, v in tensors.items()}, staged, {"slidefree": json.dumps(record)})


def save_checkpoint(path: Path, state: nn.Module, optimizers: Optimizers, record: Record) -> None:
    """`state` holds every weight and buffer of the run. Optimiser moments are stored under their weight's name."""
    tensors = {f"state/{name}": value for name, value in state.state_dict().items()}
    for phase, optimizer in optimizers.items():
        for name, parameter in state.named_parameters():
            tensors |= {f"{phase}/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    save_tensors(path, tensors, record)


def checkpoint_record(path: Path) -> Record | None:
    if not path.exists():
        return None
    with reading(path), safe_open(path, "pt") as file:
        record = parse_record((file.metadata() or {}).get("slidefree"))
    if record is None or record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: is not a checkpoint that this slidefree wrote. Upgrade, or give --out another folder."
        )
    return record


def load_checkpoint(path: Path, state: nn.Module, optimizers: Optimizers) -> None:
    with reading(path):
        tensors = load_file(path)
    ours = {_lasting(name): name for name in state.state_dict()}

    def renamed(key: str) -> str:
        part, name, *moment = key.split("/")
        return "/".join([part, ours.get(_lasting(name), name), *moment])

    tensors = {renamed(key): value for key, value in tensors.items()}
    weights = {name.removeprefix("state/"): value for name, value in tensors.items() if name.startswith("state/")}
    if weights.keys() != state.state_dict().keys():
        raise InputError(
            f"{path}: its weights are named differently than this transformers names them. "
            "Resume with the version that started the run, or start anew with --init on a finished stage."
        )
    state.load_state_dict(weights)
    names = {parameter: name for name, parameter in state.named_parameters()}
    for phase, optimizer in optimizers.items():
        moments: dict[str, dict[str, Any]] = {}
        for key, value in tensors.items():
            if key.startswith(f"{phase}/"):
                _, name, moment = key.split("/")
                # In the weight's own memory layout: a fused optimiser walks both as flat arrays.
                like = state.get_parameter(name) if value.ndim else value
                moments.setdefault(name, {})[moment] = torch.empty_like(like).copy_(value)
        order = [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
        restored = {index: moments[name] for index, name in enumerate(order) if name in moments}
        optimizer.load_state_dict({"state": restored, "param_groups": optimizer.state_dict()["param_groups"]})
