"""What the benchmarks share."""

import argparse
import importlib
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch

from slidefree.inference.linears import ON_AVX512
from slidefree.inference.loading import default_device
from slidefree.inference.precision import HALF_TYPES


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--shared", type=Path, default=Path("../shared"), help="folder with baselines/ and data/")
    return arguments


def baseline(shared: Path, name: str) -> ModuleType:
    if not (shared / "baselines" / f"{name}.py").is_file():
        sys.exit(f"{shared}/baselines/{name}.py is missing. Give its parent folder with --shared.")
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(shared / "baselines"))
    return importlib.import_module(name)


def monai_metrics() -> ModuleType:
    """MONAI 1.6 imports a network, of no use to its metrics, whose decorator torch no longer has."""
    with mock.patch.object(torch.jit, "interface", lambda decorated: decorated, create=True):
        return importlib.import_module("monai.metrics")


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds of wall time, and the result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def run_cli(*arguments: object) -> tuple[float, float]:
    """Seconds and peak resident GB of one command in a fresh process."""
    # A small go-between starts it, as a child's peak begins at its parent's size.
    go_between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", go_between, sys.executable, "-m", "slidefree", *map(str, arguments)]
    seconds, done = timed(lambda: subprocess.run(command, capture_output=True, text=True))
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, int(done.stdout) * 1024 / 1e9


def report(name: str, seconds: float, reference: float, remark: str = "") -> None:
    print(f"{name:<58}{seconds:8.2f} s {reference / seconds:6.2f}x  {remark}", flush=True)


def psnr(a: np.ndarray, b: np.ndarray) -> float:
    """Of 8-bit pictures, up to 99 dB."""
    return float(10 * np.log10(255**2 / max(np.mean((a.astype(np.float32) - b) ** 2), 8.2e-6)))


def least_cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())


def matrix_peak(device: torch.device, precision: str) -> float:
    """FLOP/s of a large matrix product, by the faster of a CPU's two libraries. int8 is measured as fp32."""
    side = 8192 if device.type == "cuda" else 2048
    x = torch.randn(side, side, dtype=HALF_TYPES.get(precision, torch.float32), device=device)
    products = [lambda: x @ x]
    if device.type == "cpu" and ON_AVX512:
        packed = torch.ops.mkldnn._reorder_linear_weight(x, side)
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    return 2 * side**3 / min(timed(lambda p=product: p()[0, 0].item())[0] for product in products * 5)


def report_tiles(
    name: str, count: int, seconds: float, reference: float, flop: float, precision: str, remark: str
) -> None:
    """With the share of the peak that `flop` a tile, as the baseline computes it, comes to."""
    rate, peak = count / seconds, matrix_peak(default_device(), precision)
    share = "" if precision == "int8" else f", {rate * flop / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
    report(name, seconds, reference, f"{rate:.2f} tiles/s{share}  {remark}")
