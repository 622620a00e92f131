"""How the CPU flavour differs from upstream's own CPU build.

Upstream picks its library and several kernels from the processor's flags alone. The CPU
flavour builds only the AVX2 library, so a feature counts only if the processor has it
and upstream's AVX-512 libraries are installed too.
"""

import os
import platform
from collections.abc import Callable
from importlib.util import find_spec

import torch

MALLOC_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
_HAS_WIDE_LIBRARIES = find_spec("vllm._C_AVX512") is not None


def has_avx512() -> bool:
    return _HAS_WIDE_LIBRARIES and torch.cpu._is_avx512_supported()


def has_avx512_bf16() -> bool:
    return _HAS_WIDE_LIBRARIES and torch.cpu._is_avx512_bf16_supported()


def has_amx() -> bool:
    return _HAS_WIDE_LIBRARIES and torch.cpu._is_amx_tile_supported()


def interprets_triton() -> bool:
    """Whether the GPU model runner is to run here, under Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1" and find_spec("triton") is not None


def linear_for(dtype: torch.dtype) -> Callable[..., torch.Tensor] | None:
    """Our linear layer, where torch has no quick one for `dtype`.

    This depends on the processor alone, since torch brings those kernels itself.
    """
    is_slow = (
        platform.machine() == "x86_64" and not torch.cpu._is_avx512_bf16_supported()
    )
    if not is_slow or dtype not in (torch.bfloat16, torch.float16):
        return None
    from vllm.platforms.cpu_linear import widened_linear

    return widened_linear


def keep_freed_memory() -> None:
    """Have glibc in processes started from here reuse activations' memory.

    By default it returns them to the kernel, and every layer faults them in again.
    """
    for name, value in MALLOC_SETTINGS.items():
        os.environ.setdefault(name, value)
