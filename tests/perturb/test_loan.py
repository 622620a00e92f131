"""A switch borrows an extensible KV cache, through upstream's own function."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from vllm.perturb.weights import loader
from vllm.v1.worker import extensible_kv_cache as upstream


@pytest.mark.parametrize(
    ("method", "free_bytes", "is_lent"),
    [("write", 0, True), ("write", 2**40, False), ("send", 0, False)],
)
def test_the_cache_is_lent_only_if_it_is_needed_and_unused(
    monkeypatch, method, free_bytes, is_lent
):
    platform = SimpleNamespace(free_device_memory=lambda: free_bytes)
    monkeypatch.setattr(upstream, "current_platform", platform)
    monkeypatch.setattr(upstream, "max_layer_reload_bytes", lambda _: 2**20)
    for name in ("memory_reserved", "memory_allocated", "empty_cache"):
        monkeypatch.setattr(torch.accelerator, name, lambda: 0)
    cache = Mock(upstream.ExtensibleKVCache, buffer=Mock(), torch_memory_limit=None)
    worker = SimpleNamespace(
        model_runner=SimpleNamespace(extensible_kv_cache=cache),
        get_model=torch.nn.Module,
        _kv_cache_reclaimable=False,
    )
    with loader._room_for(worker, method):
        assert (cache.release_physical.called, cache.recommit.called) == (
            is_lent,
            False,
        )
    assert cache.recommit.called == is_lent
