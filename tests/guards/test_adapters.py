"""Which requests share cached blocks. `offline.py` reloads an adapter in an engine."""

import os

import pytest

from vllm.config import DeviceConfig, VllmConfig
from vllm.guards.adapters import AdapterLoads
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request


class Workers(set):
    """The ids that an executor holds."""

    def list_loras(self):
        return self

    def add_lora(self, adapter):
        self.add(adapter.lora_int_id)


def blocks(loads, adapter, cache_salt=None):
    request = EngineCoreRequest(
        request_id="id",
        prompt_token_ids=list(range(40)),
        mm_features=None,
        sampling_params=SamplingParams(),
        pooling_params=None,
        arrival_time=0,
        lora_request=adapter,
        cache_salt=cache_salt,
        data_parallel_rank=None,
    )
    if loads is not None:
        loads.salt(request)
    hasher = get_request_block_hasher(16, sha256)
    return set(Request.from_engine_core_request(request, hasher).block_hashes)


@pytest.fixture
def adapter(tmp_path):
    (tmp_path / "adapter_model.safetensors").touch()
    return LoRARequest("policy", 1, str(tmp_path))


@pytest.fixture
def loads(adapter):
    init_none_hash(sha256)
    loads = AdapterLoads(VllmConfig(device_config=DeviceConfig("cpu")))
    loads.load(adapter, Workers())
    return loads


def test_the_first_load_keeps_upstreams_keys(loads, adapter):
    loads.load(adapter, Workers({1}))  # As a second API server does, to no effect.
    assert blocks(loads, adapter) == blocks(None, adapter) != set()


@pytest.mark.parametrize("way", ["in place", "under a new id", "after a removal"])
def test_a_later_load_has_a_cache_of_its_own(loads, adapter, way):
    old = blocks(loads, adapter)
    adapter.load_inplace = way == "in place"
    adapter.lora_int_id += way == "under a new id"
    loads.load(adapter, Workers(() if way == "after a removal" else {1}))
    adapter.load_inplace = False
    new = blocks(loads, adapter)
    assert new.isdisjoint(old)
    assert blocks(loads, adapter) == new
    assert blocks(loads, adapter, cache_salt="a tenant").isdisjoint(new)


def test_nothing_is_shared_while_the_folder_differs_from_the_load(loads, adapter):
    old = blocks(loads, adapter)
    weights = os.path.join(adapter.lora_path, "adapter_model.safetensors")
    os.utime(weights, (1, 1))
    assert blocks(loads, adapter).isdisjoint(old | blocks(loads, adapter))
    os.remove(weights)
    assert blocks(loads, adapter) == old
