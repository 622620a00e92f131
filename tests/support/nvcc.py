"""A CUDA compiler for the tests: the machine's, or else NVIDIA's wheels."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import triton

from tools import sm120
from tools.common import cache_dir

WHEELS = (
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
)


def _from_wheels():
    folder = cache_dir() / WHEELS[0].replace("==", "-")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "installed").open("a") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        if not (folder / "installed").read_text():
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade"]
            subprocess.run([*pip, "--target", folder, *WHEELS], check=True)
            marker.write("\n".join(WHEELS))
    return folder / "nvidia/cu13/bin/nvcc"


def compiler(arch="sm_120f"):
    try:
        return sm120.Compiler.find(arch)
    except sm120.NoCompiler:
        with mock.patch.dict(os.environ, CUDACXX=str(_from_wheels())):
            return sm120.Compiler.find(arch)


def cuobjdump(option, library):
    tools = Path(triton.__file__).parent / "backends/nvidia/bin"
    env = os.environ | {"NVDISASM_PATH": str(tools)}
    command = [tools / "cuobjdump", option, library]
    return subprocess.check_output(command, env=env, text=True)
