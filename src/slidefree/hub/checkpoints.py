"""Other programs' weight files, read as tensors only."""

import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from slidefree.errors import InputError, reading

Weights = dict[str, Tensor]


def read_checkpoint(path: Path) -> Any:
    with reading(path):
        if path.suffix == ".safetensors":
            return load_file(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path}: is not a plain file of tensors, and loading it could run code. "
                "Save the weights alone, with torch.save(model.state_dict(), ...)."
            ) from error


def read_weights(path: Path) -> Weights:
    """A state dict in float32, without the wrappers that training code puts around one."""
    content = read_checkpoint(path)
    for wrapper in ("state_dict", "model"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not isinstance(content, dict) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        raise InputError(f"{path}: holds no state dict. Give the file with the network's weights.")
    return {str(key).removeprefix("module."): value.float().contiguous() for key, value in content.items()}
