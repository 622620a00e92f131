"""Choose between a kernel's two versions: Triton on GPUs, C++ on CPUs."""

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch


class Choice(NamedTuple):
    module: ModuleType
    name: str


def choose(
    device: torch.device, package: str, triton: str = "triton_kernels"
) -> Choice:
    """The package's module `cpp` or its Triton one. Only the chosen one is imported."""
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return Choice(import_module(f"{package}.cpp"), "C++")
    return Choice(import_module(f"{package}.{triton}"), "Triton")


def load_cpp() -> None:
    """Register the kernels of `csrc/cpu` under `torch.ops.poc`."""
    library = find_spec("vllm._poc_C")
    if library is None or library.origin is None:
        raise ImportError(
            "The CPU kernels are missing: install with VLLM_TARGET_DEVICE=cpu"
        )
    torch.ops.load_library(library.origin)
