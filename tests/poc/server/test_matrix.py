"""Each kind of model and of parallelism against the oracle, with chat alongside."""

import json

import pytest

from tests.replay.network import REPLAY_FLAGS, assert_replays_and_audits
from tests.support import checks, tiny_models, work
from tests.support.oracle import Oracle
from tests.support.receiver import wait_until
from tests.support.server import (
    INSPECTED,
    INTERPRETED,
    ONE_PROCESS,
    SHARED_NODE,
    SPAWNED,
    Server,
)

pytestmark = pytest.mark.slow

POC = ["--enable-poc", "--poc-step-tokens=40", "--poc-callback-interval=0.2"]
POC += REPLAY_FLAGS
QUICK = "--worker-cls=tests.support.workers.QuickWorker"
# Two of these, in one pass, do not fit a step.
CHAIN = {"seq_len": 17, "max_tokens": 6}


def check(server, receiver, has_chunks=True):
    oracle = Oracle(server.model)
    checks.assert_matches_oracle(server, oracle, [0, 1, 2], seq_len=75)
    checks.assert_decodes_like_the_oracle(server, oracle, [0, 1], **CHAIN)
    checks.assert_mines_beside_chat(server, oracle, receiver)
    assert_replays_and_audits(server, has_chunks=has_chunks)
    return oracle


@pytest.mark.parametrize(
    ("family", "args"),
    [
        ("deepseek_v3", []),
        ("gemma3", []),
        ("llava", ["--language-model-only"]),
    ],
)
def test_model_family(tiny_model, receiver, family, args):
    with Server(tiny_model(family), *POC, *args, env=ONE_PROCESS) as server:
        # On a CPU, upstream runs MLA without chunked prefill.
        oracle = check(server, receiver, has_chunks=family != "deepseek_v3")
        checks.assert_right_past_block_and_chunk_sizes(server, oracle)


def test_minimax_at_the_networks_sizes(tiny_model, receiver):
    args = [*POC, checks.NETWORK_CONTEXT]
    with Server(tiny_model("minimax_m2"), *args, env=ONE_PROCESS) as server:
        oracle = check(server, receiver)
        checks.assert_right_past_block_and_chunk_sizes(server, oracle)
        checks.assert_right_at_the_networks_sizes(server, oracle)


def test_a_mamba_hybrid_also_after_nan(tiny_model, receiver, tmp_path):
    source = tiny_model("granite_hybrid")
    model = tiny_models.with_nan(source, tmp_path / "m", tiny_models.EMBEDDINGS, 255)
    # Steps long enough to hold a state checkpoint.
    args = ["--poc-step-tokens=512", "--enable-prefix-caching"]
    with Server(model, *POC, *args, env=ONE_PROCESS) as server:
        oracle = check(server, receiver)
        checks.assert_right_past_block_and_chunk_sizes(server, oracle)
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        checks.assert_chats_nan_stays_its_own(server, oracle, 255)


@pytest.mark.parametrize(
    ("family", "worker", "args"),
    [
        ("llama", "CountingWorker", ["--pipeline-parallel-size=2"]),
        ("minimax_m2", "PiecewiseWorker", []),
    ],
)
def test_chat_and_poc_compile_once_each(tiny_model, receiver, family, worker, args):
    args = [*args, "--no-enforce-eager", f"--worker-cls=tests.support.workers.{worker}"]
    # Without the caches, whose hits would hide a compilation.
    env = INSPECTED | {"VLLM_DISABLE_COMPILE_CACHE": "1"}
    with Server(tiny_model(family), *POC, *args, work.FLAG, env=env) as server:
        assert server.rpc("num_graphs") == {"chat": 1, "poc": 1}
        at_start = server.rpc("num_compilations")
        oracle = check(server, receiver)
        checks.assert_matches_oracle(server, oracle, [5], seq_len=1, block_hash="new")
        checks.assert_right_past_block_and_chunk_sizes(server, oracle)
        checks.ask_every_kind_of_sampling(server)
        assert server.rpc("num_compilations") == at_start
        work.assert_saves_work(server, *(4, 3) if family == "minimax_m2" else ())


@pytest.mark.parametrize(
    ("family", "flags", "env"),
    [
        ("minimax_m2", ["--tensor-parallel-size=2"], SPAWNED),
        ("qwen3_moe", ["--pipeline-parallel-size=2", QUICK], INTERPRETED),
    ],
    ids=["tp", "pp-async-gpu-runner"],
)
def test_model_split_over_two_ranks(tiny_model, receiver, family, flags, env):
    flags = *POC, *flags, work.FLAG
    with Server(tiny_model(family), *flags, env=env | INSPECTED) as server:
        oracle = check(server, receiver)
        if family == "minimax_m2":
            work.assert_saves_work(server, products=4)
        seq_len, max_tokens = (130, 12) if env is INTERPRETED else (1000, 100)
        checks.assert_survives_preemption(server, oracle, seq_len)
        checks.assert_chain_survives_preemption(server, oracle, max_tokens)


@pytest.mark.parametrize("family", ["llama", "minimax_m2"])
def test_data_parallel(tiny_model, receiver, family):
    args = ["--data-parallel-size=2", "--api-server-count=2", work.FLAG]
    env = INSPECTED | SHARED_NODE
    with Server(tiny_model(family), *POC, *args, env=env) as server:
        assert "so one API server runs" in server.log
        # One nonce leaves the other rank idle; with MoE it must still take part.
        checks.assert_matches_oracle(server, Oracle(server.model), [11], seq_len=75)
        checks.assert_right_past_block_and_chunk_sizes(server, check(server, receiver))
        for engine in "01":
            assert server.metric("vllm:iteration_tokens_total_count", engine=engine) > 0
        # Experts that ranks share get every row, and all but one pass for padding.
        expected = [35 if family == "minimax_m2" else 1, 1]
        wait_until(lambda: work.work_of(server)["mlp"] == [expected])


def test_speculative_decoding_for_chat(tiny_model, receiver):
    model = tiny_model("qwen3")
    drafts = json.dumps(
        {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    )
    flags = *POC, QUICK, f"--speculative-config={drafts}"
    with Server(model, *flags, env=INSPECTED | INTERPRETED | ONE_PROCESS) as server:
        checks.assert_matches_oracle(server, Oracle(model), [0, 1, 2, 3, 4], seq_len=1)
        assert server.metric("vllm:spec_decode_num_drafts_total") == 0
        check(server, receiver)
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
