"""Graphs exported from a model and run by OpenVINO, which needs no compiler. They are cached on disk."""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from slidefree.cache import cached
from slidefree.errors import InputError, require

KEPT_GRAPHS = 8  # Each is as large as the model's weights.


def available() -> bool:
    return find_spec("openvino") is not None


def _openvino() -> ModuleType:
    # Importing openvino reports usage unless this import fails. Its converter then takes a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return require("openvino", package="openvino", purpose="An exported graph")


def _export(module: nn.Module, shapes: Sequence[tuple[int, ...]]) -> Any:
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
        program = torch.export.export(module, tuple(map(torch.zeros, shapes)))
        return _openvino().convert_model(program, input=list(map(list, shapes)))


def _cached_export(module: nn.Module, shapes: Sequence[tuple[int, ...]], weights_key: str) -> Any:
    openvino = _openvino()
    code = sorted({Path(inspect.getfile(type(part))) for part in module.modules()})
    key = weights_key, shapes, torch.__version__, openvino.__version__, [file.read_bytes() for file in code]

    def save(folder: Path) -> None:
        openvino.save_model(_export(module, shapes), folder / "graph.xml", compress_to_fp16=False)

    try:
        return openvino.Core().read_model(cached("graphs", key, save, keep=KEPT_GRAPHS) / "graph.xml")
    except (InputError, RuntimeError):  # A full or read-only disk only costs each run an export.
        return _export(module, shapes)


def compile_graph(
    module: nn.Module, shapes: Sequence[tuple[int, ...]], *, bf16: bool, weights_key: str
) -> Callable[..., Tensor]:
    """`module` for inputs of exactly these `shapes`. `weights_key` must change whenever its weights do."""
    settings = {"INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = _openvino().Core().compile_model(_cached_export(module, shapes, weights_key), "CPU", settings)
    return lambda *inputs: torch.from_numpy(compiled([x.contiguous().numpy() for x in inputs])[0])
