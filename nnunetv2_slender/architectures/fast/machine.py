"""What the fast path may use here."""

import os

import torch
from torch import Tensor


def suits_channels_last(x: Tensor) -> bool:
    """On a CPU with oneDNN. A compiler picks layouts and kernels by itself."""
    is_eager = x.is_cpu and not torch.compiler.is_compiling()
    return is_eager and torch.backends.mkldnn.is_available() and x.numel() > 0


def is_on_fast_path(x: Tensor) -> bool:
    return suits_channels_last(x) and x.stride(1) == 1


def computes_in_float32(x: Tensor) -> bool:
    """On the fast path, where arithmetic then costs more than moving the features."""
    return is_on_fast_path(x) and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def uses_bfloat16() -> bool:
    """By default, if the CPU computes in it. Others emulate it, many times more slowly than float32."""
    choice = os.environ.get("SLENDER_CPU_PRECISION") or "auto"
    if choice not in ("auto", "float32", "bfloat16"):
        raise ValueError(f"SLENDER_CPU_PRECISION must be auto, float32 or bfloat16, not {choice!r}")
    is_native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return is_native() if choice == "auto" else choice == "bfloat16"
