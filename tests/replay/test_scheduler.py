"""The real schedulers and grammars, with a worker that notes what it is asked."""

import copy
import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch

from tests.replay.network import EOS
from vllm.engine.arg_utils import EngineArgs
from vllm.replay.engine import scheduler as one_pass
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.replay import ChatPlan, ReplayPlan
from vllm.v1.request import Request
from vllm.v1.results import ReplayScores, StepResults
from vllm.v1.structured_output import StructuredOutputManager

BLOCK_SIZE, NUM_BLOCKS, MAX_MASKS = 16, 20, 24


@pytest.fixture(scope="module")
def base_config(tiny_model):
    sizes = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 96}
    model = tiny_model("qwen3")
    args = EngineArgs(model, block_size=BLOCK_SIZE, enforce_eager=True, **sizes)
    return args.create_engine_config()


def make_scheduler(base, is_async):
    config = copy.deepcopy(base)
    config.scheduler_config.async_scheduling = is_async
    config.cache_config.num_gpu_blocks = NUM_BLOCKS
    spec = AttentionSpec(
        block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32
    )
    group = KVCacheGroup({"a": spec}, FullAttentionManager.config(), BLOCK_SIZE, True)
    init_none_hash(sha256)
    return one_pass.with_replays(config.scheduler_config.get_scheduler_cls())(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(
            num_blocks=NUM_BLOCKS, kv_cache_tensors=[], kv_cache_groups=[group]
        ),
        block_size=BLOCK_SIZE,
        structured_output_manager=StructuredOutputManager(config),
    )


def add_replay(scheduler, name, prompt_len, trace):
    grammar = StructuredOutputsParams(regex="(ab1)+")
    grammar._backend = "xgrammar"
    params = SamplingParams(max_tokens=len(trace), structured_outputs=grammar)
    params.update_from_generation_config({}, EOS)
    params.trace_decode_token_ids = trace
    plan = ChatPlan(replay=ReplayPlan(in_one_pass=True))
    hasher = get_request_block_hasher(BLOCK_SIZE, sha256, 0)
    request = Request(
        name, [9] * prompt_len, params, None, block_hasher=hasher, chat_plan=plan
    )
    scheduler.structured_output_manager.grammar_init(request)
    while request.structured_output_request.grammar is None:
        pass
    scheduler.add_request(request)


def run(scheduler, step, traces, allowed):
    """A row's logprob is its position, and `allowed` gets what its mask allows."""
    sizes = step.num_scheduled_tokens
    output = ModelRunnerOutput(req_ids=list(sizes), sampled_token_ids=[])
    for name in sizes:
        is_last = not scheduler.requests[name].is_prefill_chunk
        output.sampled_token_ids.append(traces[name][-1:] if is_last else [])
    output.results = StepResults(replays={})
    grammars = scheduler.get_grammar_bitmask(step)
    replays = grammars.replays if grammars else {}
    assert sum(len(rows.token_ids) for rows in replays.values()) <= MAX_MASKS
    for name, rows in replays.items():
        start = scheduler.requests[name].num_computed_tokens - sizes[name]
        offsets = np.arange(len(rows.token_ids)) + rows.offset
        assert 0 <= offsets[0] <= offsets[-1] < sizes[name]
        output.results.replays[name] = ReplayScores(
            np.array(rows.token_ids)[:, None], (start + offsets)[:, None], offsets, None
        )
        for mask in rows.masks.distinct[rows.masks.index_of_row]:
            bits = np.unpackbits(mask, bitorder="little")
            allowed[name].append(set(bits.nonzero()[0].tolist()) - {EOS})
    return output


@pytest.mark.parametrize("is_hybrid", [False, True])
@pytest.mark.parametrize("depth", [1, 3])
def test_each_row_is_scored_once_under_the_limit_on_masks(
    base_config, ids, monkeypatch, depth, is_hybrid
):
    monkeypatch.setattr(one_pass, "_MASKS_PER_STEP", MAX_MASKS)
    scheduler, rng = make_scheduler(base_config, depth > 1), random.Random(depth)
    scheduler.need_mamba_block_aligned_split = is_hybrid
    prompt_lens = {str(i): rng.randint(1, 100) for i in range(12)}
    traces = {name: ids("ab1" * 40)[: rng.randint(1, 120)] for name in prompt_lens}
    for name, trace in traces.items():
        add_replay(scheduler, name, prompt_lens[name], trace)

    in_flight, allowed, outputs = deque(), defaultdict(list), {}
    for number in range(1000):
        step = scheduler.schedule()
        for name in step.num_scheduled_tokens if is_hybrid else ():
            request = scheduler.requests[name]
            end = request.num_computed_tokens
            assert end % BLOCK_SIZE == 0 or end >= request.num_tokens - 1
        in_flight.append((step, run(scheduler, step, traces, allowed)))
        if number % 7 == 6:  # This drops the sampled tokens of the steps in flight.
            scheduler.reset_prefix_cache(reset_running_requests=True)
        if len(in_flight) == depth:
            for reply in scheduler.update_from_output(*in_flight.popleft()).values():
                outputs |= {each.request_id: each for each in reply.outputs}
        if not scheduler.has_requests():
            break

    for name, trace in traces.items():
        assert outputs[name].new_token_ids == trace
        positions = outputs[name].new_logprobs.logprobs[:, 0].tolist()
        assert positions == [prompt_lens[name] - 1 + i for i in range(len(trace))]
        assert allowed[name] == [{token_id} for token_id in trace]
    assert scheduler._answers == {}
