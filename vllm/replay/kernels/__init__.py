"""The network's sampling noise: Triton on GPUs, C++ on CPUs. `twins` defines it."""

from types import ModuleType

import torch

from vllm.fork.kernels import choose


def for_device(device: torch.device) -> ModuleType:
    """A module with the twins' `draw`, `exponentials` and `accept`."""
    return choose(device, __name__).module
