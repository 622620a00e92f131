"""Where the base lives, decided before any of it is copied."""

from dataclasses import dataclass

import torch

from vllm.config import VllmConfig
from vllm.perturb.errors import Refusal
from vllm.utils.cpu_resource_utils import get_available_memory
from vllm.utils.mem_utils import device_memory_info
from vllm.utils.platform_utils import is_pin_memory_available

_KV_CACHE_SHARE = 0.25


@dataclass(frozen=True)
class Room:
    """Bytes that one rank may take."""

    host: int
    device: int = 0
    kv_cache: int = 0
    """What `auto` leaves free on the device."""

    @classmethod
    def measure(cls, config: VllmConfig, device: torch.device) -> "Room":
        parallel = config.parallel_config
        ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        host = get_available_memory() // ranks
        if device.type == "cpu":
            return cls(host)
        torch.accelerator.empty_cache()
        free, total = device_memory_info(device)
        barred = total * (1 - config.cache_config.resolved_gpu_memory_utilization)
        return cls(host, max(0, int(free - barred)), int(total * _KV_CACHE_SHARE))


@dataclass(frozen=True)
class Placement:
    device: torch.device
    is_pinned: bool = False

    @classmethod
    def choose(
        cls, wanted: str, size: int, room: Room, device: torch.device
    ) -> "Placement":
        if device.type != "cpu" and wanted != "host":
            if size + (room.kv_cache if wanted == "auto" else 0) <= room.device:
                return cls(device)
            if wanted == "device":
                raise _no_room(size, room.device, "the device", "--perturb-base host")
        if size > room.host:
            raise _no_room(size, room.host, "the host", "--perturb-include")
        # Torch rounds each pinned allocation up to a power of two.
        may_pin = device.type != "cpu" and 2 * size <= room.host
        return cls(torch.device("cpu"), may_pin and is_pin_memory_available())

    @classmethod
    def for_float32(
        cls, config: VllmConfig, device: torch.device, size: int
    ) -> "Placement":
        """On the host: by the first commit, the KV cache has the device's memory."""
        room = Room.measure(config, torch.device("cpu"))
        if size > room.host:
            what, flag = (
                "the float32 weights of commits",
                "--perturb-commits stochastic",
            )
            raise _no_room(size, room.host, "the host", flag, what)
        return cls.choose("host", size, room, device)

    def keep(
        self, weight: torch.Tensor, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        copy = torch.empty_like(
            weight, dtype=dtype, device=self.device, pin_memory=self.is_pinned
        )
        return copy.copy_(weight)


def _no_room(
    size: int, room: int, where: str, flag: str, what: str = "the base weights"
) -> Refusal:
    return Refusal(
        f"{what} need {size / 2**30:.2f} GiB for each rank, and {where} has "
        f"{room / 2**30:.2f} GiB to spare; see {flag}"
    )
