from types import SimpleNamespace

import pytest

from vllm.sm120.workspace import attention_bytes


@pytest.mark.parametrize(
    ("num_heads", "context", "mebibytes"),
    [(64, 400_000, 213), (32, 400_000, 106), (64, 4096, 44)],
)
def test_only_all_heads_at_a_long_context_outgrow_upstreams_128_mib(
    num_heads, context, mebibytes
):
    settings = SimpleNamespace(index_topk=512)
    model = SimpleNamespace(max_model_len=context, hf_config=settings)
    needed = attention_bytes(SimpleNamespace(model_config=model), num_heads, 128)
    assert round(needed / 2**20) == mebibytes
