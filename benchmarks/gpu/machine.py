"""The card, the driver and the versions that a report is about."""

import os
import platform
from importlib.metadata import version

import msgspec

from vllm.platforms import current_platform
from vllm.utils.import_utils import import_pynvml

_PACKAGES = ("vllm", "torch", "triton", "transformers")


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
