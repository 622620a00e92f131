"""Offer the kernels to vLLM's registries, on a card that passes the start-up check."""

import functools
import subprocess
import sys
from typing import TYPE_CHECKING, Any

import torch

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.sm120 import library, ops

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoEKernelOracle

logger = init_logger(__name__)

CAPABILITIES = ((12, 0), (12, 1))
CHECK_TIMEOUT_SECONDS = 300


def _run_check(command: list[str]) -> str:
    """Run the start-up check, and return why it failed, or "".

    It gets a process of its own, because a kernel that faults or hangs ruins its CUDA
    context.
    """
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=CHECK_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"the start-up check did not end in {CHECK_TIMEOUT_SECONDS} s"
    if not done.returncode:
        return ""
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAIL")]
    details = failures or done.stderr.splitlines()[-8:]
    return "\n  ".join([f"the start-up check exited with {done.returncode}", *details])


def _check_command() -> list[str]:
    device = str(torch.cuda.current_device())
    return [sys.executable, "-P", "-m", "vllm.sm120.selfcheck", device]


def _capability() -> tuple[int, int] | None:
    return torch.cuda.get_device_capability() if current_platform.is_cuda() else None


@functools.cache
def _load() -> str:
    """Load the kernels, or return why not. Cached, since a worker has one card."""
    if _capability() not in CAPABILITIES:
        return "this device is not an SM120 or SM121 GPU"
    if (path := library.installed()) is None:
        return "this build lacks them: reinstall where nvcc 12.9 or newer is found"
    logger.info("Comparing the SM120 FP8 kernels with upstream's on this GPU")
    if objection := _run_check(_check_command()):
        return objection
    ops.implement(library.Library(path).launch)
    logger.info("The SM120 FP8 kernels agree with upstream's")
    return ""


def _usable(config: VllmConfig) -> bool:
    if objection := _load():
        logger.warning("Keeping upstream's FP8 kernels over SM120's: %s", objection)
        # The flag is in the compile cache's key, so clearing it keeps a cached graph
        # that calls our kernels from being reused.
        config.features.enable_sm120_fp8 = False
    return not objection


def linear_kernels(config: VllmConfig, quantization: str, layer: Any) -> list[Any]:
    """The kernels to try before upstream's for a linear layer."""
    from vllm.sm120.linear import Sm120BlockKernel, Sm120TensorKernel

    kernels: dict[str, Any] = {
        "fp8_block_w8a8": Sm120BlockKernel,
        "fp8_w8a8": Sm120TensorKernel,
    }
    if not ((kernel := kernels.get(quantization)) and _usable(config)):
        return []
    fits, reason = kernel.can_implement(layer)
    if not fits:
        logger.info_once("Some linear layers keep upstream's FP8 kernels: %s", reason)
    return [kernel] if fits else []


def experts(config: VllmConfig, oracle: "Fp8MoEKernelOracle") -> type[Any] | None:
    """Our experts, if they suit the layer that `oracle` is choosing for."""
    from vllm.sm120.experts import Sm120Experts

    if not _usable(config):
        return None
    assert oracle.oot_backend is not None
    chosen, rejections = oracle.try_backend(
        oracle.oot_backend, [Sm120Experts], backend_name="sm120"
    )
    for _, reason in rejections:
        logger.info_once("Some MoE layers keep upstream's FP8 kernels: %s", reason)
    return chosen
