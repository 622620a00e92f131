"""This install's flavour, and whether its machine could do better."""

import shutil
from importlib.metadata import version
from pathlib import Path


def is_cpu_flavour() -> bool:
    return "cpu" in version("vllm")


def has_gpu() -> bool:
    """Asks nothing of torch, whose CPU builds see no GPU."""
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None
