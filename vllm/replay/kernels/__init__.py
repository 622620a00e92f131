"""The network's sampling noise: Triton on GPUs, C++ on CPUs. `twins` defines it."""

import os
from importlib import import_module
from types import ModuleType

import torch


def for_device(device: torch.device) -> ModuleType:
    """A module with the twins' `draw`, `exponentials` and `accept`."""
    is_native = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"
    return import_module(f"{__name__}.{'cpp' if is_native else 'triton_kernels'}")
