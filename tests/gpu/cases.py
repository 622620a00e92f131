"""The cases of `make gpu-check`, their machine, and what they are told."""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec

# Each part must end within 8 minutes on the offline machine, unpacking included. There
# the cases of correctness all run at once, and the timings one after another.
PART_SECONDS = 450
SERVER_CHECKS = "tests/gpu/test_server.py"
_PACKAGES = ("vllm", "torch", "triton", "transformers")


class Case(NamedTuple):
    name: str
    file: str
    """The case is this file's tests that are marked `gpu(case=name)`."""
    max_seconds: float = PART_SECONDS
    needs_gpu: bool = True


PARTS = {
    # The slowest come first.
    "correctness": [
        Case("fp8-graphs", SERVER_CHECKS),
        Case("mla-graphs", SERVER_CHECKS),
        Case("moe-graphs", SERVER_CHECKS),
        Case("dense-graphs", SERVER_CHECKS),
        # The CPU flavour has no kernel for FP8 in blocks.
        Case("fp8-eager", SERVER_CHECKS),
        Case("mla-eager", SERVER_CHECKS, needs_gpu=False),
        Case("moe-eager", SERVER_CHECKS, needs_gpu=False),
        Case("dense-eager", SERVER_CHECKS, needs_gpu=False),
        Case("kernels", "tests/gpu/test_kernels.py", needs_gpu=False),
        Case("sm120", "tests/gpu/test_sm120.py"),
    ],
    "launch": [Case("full-card", "tests/gpu/test_full_card.py")],
    "timings": [
        Case("engine-speed", "benchmarks/gpu/speed.py", 330),
        Case("kernel-speed", "benchmarks/gpu/kernels.py", 60),
        Case("sm120-speed", "benchmarks/gpu/sm120.py", 60),
    ],
}
CASES = {case.name: case for part in PARTS.values() for case in part}


class Machine(msgspec.Struct):
    num_cores: int
    versions: dict[str, str]
    card: str = "none: the CPU flavour"
    capability: tuple[int, int] = (0, 0)
    memory_gib: float = 0.0
    driver: str = "none"
    is_null: bool = False
    """The card is the null GPU, whose kernels do nothing."""

    @property
    def has_gpu(self) -> bool:
        return self.capability > (0, 0)

    @classmethod
    def find(cls) -> "Machine":
        """NVML answers without taking any of the card's memory."""
        # Every run of pytest imports this file, and few need vLLM at that point.
        from vllm.platforms import current_platform
        from vllm.utils.import_utils import import_pynvml

        versions = {"Python": platform.python_version()}
        versions |= {name: version(name) for name in _PACKAGES}
        machine = cls(len(os.sched_getaffinity(0)), versions)
        if not current_platform.is_cuda():
            return machine
        nvml = import_pynvml()
        nvml.nvmlInit()
        cuda = nvml.nvmlSystemGetCudaDriverVersion_v2()
        machine.driver = (
            f"{nvml.nvmlSystemGetDriverVersion()}, "
            f"for CUDA {cuda // 1000}.{cuda % 1000 // 10}"
        )
        capability = current_platform.get_device_capability()
        assert capability is not None
        machine.capability = capability.major, capability.minor
        machine.card = current_platform.get_device_name()
        machine.memory_gib = current_platform.get_device_total_memory() / 2**30
        machine.is_null = "NULLGPU_REPORT" in os.environ
        return machine


class Order(msgspec.Struct):
    """What a case's process is told."""

    name: str
    machine: Machine
    logs: str
    server_flags: list[str] = []
    sm120_library: str | None = None

    @property
    def results(self) -> Path:
        return Path(self.logs, f"{self.name}.json")
