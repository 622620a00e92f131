"""Give each load of an adapter a prefix cache of its own.

Upstream keys an adapter's blocks by its name and path, but a trainer writes new weights
to the same folder. So the engine core salts the requests of every later load. The first
load keeps upstream's keys, which routers and other servers compute too.

A worker also reads the folder unasked, after it has evicted the adapter. So between a
change to the folder and the next load, the weights are unknown, and nothing is shared.

A server with members has no place for an adapter, and is refused one here, before any
worker is asked.
"""

import hashlib
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.utils import random_uuid
from vllm.v1.engine import EngineCoreRequest

_Stamp = dict[str, tuple[int, int]]


def _stamp(adapter: LoRARequest) -> _Stamp:
    """Empty if the adapter is not in a folder of this machine, or no longer."""
    with suppress(OSError), os.scandir(os.path.expanduser(adapter.lora_path)) as files:
        return {
            file.name: (file.stat().st_mtime_ns, file.stat().st_size)
            for file in files
            if file.name.startswith("adapter_")
        }
    return {}


@dataclass(frozen=True)
class _Load:
    salt: str
    stamp: _Stamp


class AdapterLoads:
    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._seen: set[tuple[str, str]] = set()
        self._loads: dict[int, _Load] = {}
        # Requests are salted in the input thread, and adapters loaded in the main one.
        self._lock = threading.Lock()

    @staticmethod
    def of(core: Any) -> "AdapterLoads":
        if "adapter_loads" not in vars(core):
            vars(core).setdefault("adapter_loads", AdapterLoads(core.vllm_config))
        return core.adapter_loads

    def _salt_of(
        self, adapter: LoRARequest, stamp: _Stamp, is_new: bool = False
    ) -> str:
        """As in the workers, an id is loaded when it is new or asks to be replaced."""
        key = adapter.lora_name, adapter.lora_path
        with self._lock:
            if is_new or adapter.load_inplace or adapter.lora_int_id not in self._loads:
                salt = random_uuid() if key in self._seen else ""
                self._loads[adapter.lora_int_id] = _Load(salt, stamp)
            self._seen.add(key)
            load = self._loads[adapter.lora_int_id]
        return load.salt if stamp in (load.stamp, {}) else random_uuid()

    def load(self, adapter: LoRARequest, executor: Any) -> bool:
        if self._config.has_members:
            raise ValueError("A server with --perturb-members takes no LoRA adapters")
        stamp, is_new = (
            _stamp(adapter),
            adapter.lora_int_id not in executor.list_loras(),
        )
        # The weights go first, so that the old ones compute nothing under the new salt.
        is_added = executor.add_lora(adapter)
        self._salt_of(adapter, stamp, is_new)
        return is_added

    def salt(self, request: EngineCoreRequest) -> None:
        # A member's name says all about its weights.
        if (adapter := request.lora_request) is None or self._config.has_members:
            return
        if not (salt := self._salt_of(adapter, _stamp(adapter))):
            return
        both = f"{salt}:{request.cache_salt or ''}"
        request.cache_salt = hashlib.sha256(both.encode()).hexdigest()
        request.block_hashes = None  # A front end computed them without the salt.
        lora_config = self._config.lora_config
        if lora_config is not None and lora_config.enable_tower_connector_lora:
            for feature in request.mm_features or ():  # These key the encoder's cache.
                feature.identifier = f"{salt}:{feature.identifier}"
