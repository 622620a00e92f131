"""The sizes that the profile chooses, for the network's models on its cards."""

from types import SimpleNamespace

import pytest

from vllm.config.poc import PocConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.gonka import sizes
from vllm.usage.usage_lib import UsageContext

GIB = 1 << 30
MINIMAX_BYTES = 230e9
ONE_STAGE = SimpleNamespace(pipeline_parallel_size=1)


def minimax(num_ranks):
    return SimpleNamespace(
        max_model_len=180_000,
        use_mla=False,
        hf_text_config=SimpleNamespace(),
        get_num_experts_per_tok=lambda: 8,
        get_hidden_size=lambda: 3072,
        get_num_layers_by_block_type=lambda *_: 62,
        get_num_kv_heads=lambda _: 8 // num_ranks,
        get_head_size=lambda: 128,
    )


@pytest.mark.parametrize(
    ("num_ranks", "card_gib", "share", "cache_dtype", "num_tokens"),
    [
        (4, 79.6, 0.92, "fp8", 32_768),
        (2, 140.4, 0.92, "fp8", 32_768),
        (4, 79.6, 0.83, "fp8", 16_384),
        (2, 140.4, 0.92, "auto", 0),
    ],
)
def test_a_step_leaves_room_for_one_context(
    num_ranks, card_gib, share, cache_dtype, num_tokens
):
    free = card_gib * GIB * share - MINIMAX_BYTES / num_ranks
    model = minimax(num_ranks)
    assert sizes.step_tokens_that_fit(model, ONE_STAGE, cache_dtype, free) == num_tokens


@pytest.mark.parametrize(
    ("free_gib", "num_tokens"), [(45, 32_768), (30, 16_384), (14, 0)]
)
def test_deepseeks_compressor_states_grow_with_the_step(free_gib, num_tokens):
    model = minimax(4)
    model.hf_text_config.compress_ratios = [0, 0] + [4, 128] * 20 + [4]
    fitting = sizes.step_tokens_that_fit(model, ONE_STAGE, "fp8", free_gib * GIB)
    assert fitting == num_tokens


@pytest.fixture
def fitted(tiny_model, monkeypatch):
    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    card = SimpleNamespace(
        is_cuda_alike=lambda: True, get_device_total_memory=lambda: 8 * GIB
    )
    monkeypatch.setattr(sizes, "current_platform", card)

    def fitted(step_tokens=0, **given):
        poc = PocConfig(step_tokens=step_tokens)
        args = EngineArgs(tiny_model("qwen3"), poc_config=poc, **given)
        config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
        scheduler = config.scheduler_config
        return (
            config.poc_config.step_tokens,
            scheduler.max_num_scheduled_tokens or scheduler.max_num_batched_tokens,
            args.compilation_config.max_decode_cudagraph_capture_requests,
        )

    return fitted


def test_pocs_steps_and_graphs_grow_and_chats_steps_do_not(fitted):
    assert fitted(max_num_seqs=1024) == (32_768, 2048, 1024)
    assert fitted(step_tokens=65_536) == (65_536, 2048, 128)


def test_what_the_host_gives_stands(fitted, monkeypatch):
    given = {"max_num_batched_tokens": 256, "max_cudagraph_capture_size": 8}
    assert fitted(**given) == (256, 256, None)
    assert fitted(gpu_memory_utilization=0.3)[:2] == (512, 2048)
    assert fitted(kv_cache_memory_bytes=GIB)[:2] == (512, 2048)
    monkeypatch.delenv("VLLM_POC_PROFILE")
    assert fitted() == (512, 2048, None)
