"""Which number type to compute in."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from slidefree.errors import InputError, check_choice

PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(precision: str, device: torch.device) -> str:
    """`auto` is a 16-bit type where the hardware runs one natively, and fp32 elsewhere."""
    check_choice("precision", precision, PRECISIONS)
    if precision == "int8" and device.type != "cpu":
        raise InputError("--precision int8 is for CPUs. On a GPU, leave --precision out.")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def is_native(precision: str, device: torch.device) -> bool:
    """Whether the hardware computes in that type itself, and need not emulate it."""
    return precision in ("fp32", resolve_precision("auto", device))


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Matrix products in the 16-bit type. Norms and residual sums stay in float32."""
    return torch.autocast(device.type, HALF_TYPES.get(precision, torch.bfloat16), enabled=precision in HALF_TYPES)


def check_finite(output: torch.Tensor, source: str, precision: str) -> None:
    if not output.isfinite().all():
        remedy = "Its weights are damaged" if precision == "fp32" else "Run again with --precision fp32"
        raise InputError(f"{source}: the model's output is not finite in {precision}. {remedy}.")


def choose_attention(model: Any, precision: str, device: torch.device) -> None:
    """On a CPU in bf16, two plain products take half the time of torch's fused attention, and less going backward."""
    if device.type == "cpu" and precision == "bf16" and is_native(precision, device):
        model.set_attn_implementation("eager")
