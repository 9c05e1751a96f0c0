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

import numpy as np
import torch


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


def matrix_peak(device: torch.device) -> float:
    """FLOP/s of a large matrix product: in bf16 on a GPU, and in fp32 on a CPU."""
    side, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (2048, torch.float32)
    x = torch.randn(side, side, dtype=dtype, device=device)
    rate = 2 * side**3 / min(timed(lambda: (x @ x)[0, 0].item())[0] for _ in range(5))
    print(f"peak: {rate / 1e9:.0f} GFLOP/s", flush=True)
    return rate
