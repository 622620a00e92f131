"""Whether this is the CPU build of the fork, and whether the machine has a GPU."""

import shutil
from importlib.metadata import version
from pathlib import Path


def is_cpu_flavour() -> bool:
    return "cpu" in version("vllm")


def has_gpu() -> bool:
    """Torch is not asked, because its CPU builds never see a GPU."""
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None
