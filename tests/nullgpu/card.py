"""Build the null GPU, put a process on it, and read what that process did.

The null GPU stands in for the CUDA libraries of H100s. Its kernels do nothing, so it
proves paths and no numbers. docs/development.md says what it checks.
"""

import os
import struct
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tools import native
from tools.common import cache_dir, fingerprint, once, run

_SOURCES = Path(__file__).parent / "csrc"
_LIBRARY = "libcuda.so.1"
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    # As in the image. Without it, vLLM asks whether it can reach NVIDIA's server.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
# The CuTe DSL links a runtime of its own, and calls it by names with an underscore.
_CUTE_CALLS = {
    "_cudaLaunchKernelEx": "cudaLaunchKernelExC",
    **{
        f"_{name}": name
        for name in (
            "cuDeviceGet",
            "cuKernelGetAttribute",
            "cuTensorMapEncodeTiled",
            "cudaDeviceGetAttribute",
            "cudaFuncSetAttribute",
            "cudaGetDevice",
            "cudaGetDeviceCount",
            "cudaKernelSetAttributeForDevice",
            "cudaLibraryGetKernel",
            "cudaLibraryLoadData",
            "cudaLibraryUnload",
            "cudaSetDevice",
        )
    },
}


class Counts(NamedTuple):
    """Sums over every process on the card. Work inside a graph counts as one replay."""

    launches: int
    """Kernels, matrix products, collectives, and copies within the device."""
    uploads: int
    downloads: int
    syncs: int
    """Waits of the host for a stream, an event or the device."""
    captures: int
    replays: int

    def __sub__(self, earlier):
        return Counts(*(a - b for a, b in zip(self, earlier, strict=True)))


_COUNTS = struct.Struct(f"{len(Counts._fields)}Q")


def library():
    def make(folder):
        headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
        run(
            *(native.compiler(), "-std=c++17", "-O1", "-Wall", "-shared", "-fPIC"),
            *("-isystem", headers, *_SOURCES.glob("*.cpp"), "-o", folder / _LIBRARY),
            f"-Wl,-soname,{_LIBRARY}",
            *(f"-Wl,--defsym={alias}={name}" for alias, name in _CUTE_CALLS.items()),
            failure="the null GPU does not compile",
        )
        for alias in ("libcuda.so", "libcudart.so", "libnvidia-ml.so.1"):
            (built.parent / alias).unlink(missing_ok=True)
            (built.parent / alias).symlink_to(_LIBRARY)

    key = fingerprint([*_SOURCES.iterdir(), Path(__file__)])
    built = cache_dir() / "native" / key / _LIBRARY
    return once(built, make)


class Report:
    """What the processes on a card have done so far."""

    def __init__(self, folder=None):
        """Without a folder, it is the report of the card that this process runs on."""
        self.folder = Path(folder or os.environ["NULLGPU_REPORT"])

    def counts(self):
        return Counts(*_COUNTS.unpack((self.folder / "counts").read_bytes()))

    def kernels(self):
        """The names of the kernels that were launched or captured."""
        return set((self.folder / "kernels").read_text().splitlines())


class Card(Report):
    """A process that starts with `env` in its environment runs on this card."""

    def __init__(self, num_devices=1):
        self._scratch = tempfile.TemporaryDirectory(prefix="nullgpu-")
        super().__init__(self._scratch.name)
        (self.folder / "counts").write_bytes(bytes(_COUNTS.size))
        (self.folder / "kernels").touch()
        path = library()
        self.env = _OFFLINE | {
            "NULLGPU_REPORT": str(self.folder),
            "NULLGPU_DEVICES": str(num_devices),
            "LD_PRELOAD": str(path),
            "LD_LIBRARY_PATH": str(path.parent),
            "LIBRARY_PATH": str(path.parent),
            "TRITON_LIBCUDA_PATH": str(path.parent),
            "VLLM_NCCL_SO_PATH": str(path),
        }
