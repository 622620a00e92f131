"""The real model on a real server, with chat taking priority."""

import base64
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from tests.support import checks
from tests.support.client import CHALLENGE, POW
from tests.support.data import SMOLLM2, TOLERANCE
from tests.support.oracle import Oracle, worst_distance
from tests.support.receiver import wait_until
from tests.support.server import SPAWNED, Server
from vllm.poc.service.workloads import PLACEHOLDER_TOKEN

MODEL = SMOLLM2["model"]
STEP_TOKENS = 128
BLOCK_SIZE = 32


@pytest.fixture(scope="module")
def server():
    with Server(
        MODEL,
        "--enable-poc",
        "--enable-prefix-caching",
        "--enable-prompt-tokens-details",
        f"--block-size={BLOCK_SIZE}",
        "--num-gpu-blocks-override=34",
        f"--poc-step-tokens={STEP_TOKENS}",
        "--poc-callback-interval=0.2",
        env=SPAWNED | {"OMP_NUM_THREADS": "2"},
        api_key="secret",
    ) as running:
        yield running


@pytest.fixture(scope="module")
def oracle():
    return Oracle(MODEL)


@pytest.fixture(scope="module")
def honest(oracle):
    return oracle.artifacts(range(8), **CHALLENGE)


def test_the_standalone_runner_and_fused_kernels_run(server):
    assert "PoC runs on StandaloneCPUModelRunner with C++ kernels" in server.log


@pytest.mark.parametrize("case", SMOLLM2["cases"], ids=lambda case: case["seq_len"])
def test_the_networks_artifacts_are_reproduced(server, oracle, case):
    challenge = {key: value for key, value in case.items() if key != "artifacts"}
    nonces = [artifact["nonce"] for artifact in case["artifacts"]]
    assert (
        worst_distance(server.generate(nonces, **challenge), case["artifacts"])
        < TOLERANCE
    )
    by_oracle = oracle.artifacts(nonces[:1], **challenge)
    assert worst_distance(by_oracle, case["artifacts"][:1]) < TOLERANCE


@pytest.mark.parametrize("batch_size", [1, 0, 10**30])
def test_a_nonce_is_the_same_alone_first_or_last(server, honest, batch_size):
    for nonces in ([5], [5, 0, 1, 2], [0, 1, 2, 5]):
        ours = server.generate(nonces, batch_size=batch_size)
        assert worst_distance(ours, [honest[nonce] for nonce in nonces]) < TOLERANCE


@pytest.mark.parametrize("stronger", [False, True])
def test_a_nonce_is_the_same_chunked_across_steps(server, oracle, stronger):
    steps = server.metric("vllm:poc_steps_total")
    checks.assert_matches_oracle(
        server, oracle, [9], seq_len=301, poc_stronger_rng=stronger
    )
    assert server.metric("vllm:poc_steps_total") - steps == 3


@pytest.mark.parametrize(("seq_len", "k_dim"), [(1, 12), (2, 1), (3, 64), (1023, 12)])
def test_the_smallest_and_largest_shapes(server, oracle, seq_len, k_dim):
    checks.assert_matches_oracle(
        server, oracle, [2**31 - 1], seq_len=seq_len, k_dim=k_dim
    )


def test_a_nonce_is_the_same_after_giving_its_slot_to_chat(server, oracle):
    checks.assert_survives_preemption(server, oracle, seq_len=600)


def test_a_nonce_is_the_same_after_giving_its_blocks_to_chat(server, oracle):
    preemptions = server.metric("vllm:poc_preemptions_total")
    steps = server.metric("vllm:poc_steps_total")
    request_id = server.enqueue([4], seq_len=900)
    wait_until(lambda: server.metric("vllm:poc_steps_total") >= steps + 3)
    prompt = list(range(100, 800))
    assert server.greedy(prompt, 1) == oracle.greedy(prompt, 1)
    assert server.metric("vllm:poc_preemptions_total") > preemptions
    expected = oracle.artifacts([4], **CHALLENGE | {"seq_len": 900})
    assert worst_distance(server.result(request_id)["artifacts"], expected) < TOLERANCE


def test_blocks_keys_and_shapes_in_flight_together_do_not_mix(server, oracle):
    changes = [{}, {"block_hash": "é other"}, {"public_key": "other"}, {"k_dim": 5}]
    with ThreadPoolExecutor(len(changes)) as pool:
        results = list(pool.map(lambda c: server.generate(range(5), **c), changes))
    for change, artifacts in zip(changes, results, strict=True):
        expected = oracle.artifacts(range(5), **CHALLENGE | change)
        assert worst_distance(artifacts, expected) < TOLERANCE


def test_honest_artifacts_pass(server, honest):
    verdict = server.validate(honest)
    assert (verdict["n_total"], verdict["n_mismatch"]) == (8, 0)
    assert verdict["fraud_detected"] is False


def assert_all_caught(server, artifacts, **fields):
    verdict = server.validate(artifacts, **fields)
    assert verdict["mismatch_nonces"] == [artifact["nonce"] for artifact in artifacts]
    assert verdict["fraud_detected"] is True


def test_the_base_model_is_fraud_in_both_schemes(server):
    cheat = Oracle("HuggingFaceTB/SmolLM2-135M")
    assert_all_caught(server, cheat.artifacts(range(4), **CHALLENGE))
    chains = [
        {"nonce": n, "k_points_steps": cheat.chain(n, **CHALLENGE, max_tokens=24)[0]}
        for n in range(2)
    ]
    assert_all_caught(server, chains, decode=True, max_tokens=24)


def test_honest_chains_pass_and_one_changed_point_does_not(server, oracle):
    mined = server.generate(range(4), decode=True, max_tokens=16)
    checks.assert_chains_are_the_oracles(oracle, mined[:1], max_tokens=16)
    verdict = server.validate(mined, decode=True, max_tokens=16)
    assert (verdict["n_total"], verdict["n_mismatch"]) == (4, 0)
    assert_all_caught(server, checks.forged(mined), decode=True, max_tokens=16)


def test_another_keys_artifacts_are_fraud(server):
    assert_all_caught(server, server.generate(range(4), public_key="someone else"))


@pytest.mark.parametrize(
    "values", [[np.nan] * 12, [], [0.5] * 11], ids=["nan", "empty", "short"]
)
def test_malformed_vectors_are_fraud(server, values):
    text = base64.b64encode(np.array(values, "<f2").tobytes()).decode()
    assert_all_caught(server, [{"nonce": n, "vector_b64": text} for n in range(3)])


def test_a_round_reports_its_nonces_and_they_validate(server, receiver):
    node = {"node_id": 1, "node_count": 2, "group_id": 1, "n_groups": 3}
    with server.mining(url=receiver.url, **node):
        wait_until(lambda: len(receiver.artifacts()) >= 4)
        assert server.status()["stats"]["nonces_per_second"] > 0
        mined = receiver.artifacts()[:4]
        assert server.validate(mined)["n_mismatch"] == 0
        wait_until(lambda: re.search(r"PoC: [1-9]\d* nonces/min", server.log))
    assert [artifact["nonce"] for artifact in mined] == [3, 9, 15, 21]
    assert server.status() == {"status": "IDLE", "config": None, "stats": None}
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)


def test_chat_is_the_same_before_during_and_after_mining(server, oracle):
    def ask(prompt):
        reply = server.ok("/v1/completions", server.completion(prompt, 8))
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["token_ids"], cached

    story = list(range(2000, 2070))
    placeholders = [PLACEHOLDER_TOKEN] * 70
    before, _ = ask(story)
    assert before == oracle.greedy(story, 8)
    yields = server.metric("vllm:poc_yields_total")
    with server.mining(seq_len=70):
        wait_until(lambda: server.num_mined() >= 3)
        # Mining neither evicts chat's prefix nor leaves one of its own.
        assert ask(story) == (before, 2 * BLOCK_SIZE)
        during = ask(placeholders)
        assert during == (oracle.greedy(placeholders, 8), 0)
    assert server.metric("vllm:poc_yields_total") > yields
    assert ask(story)[0] == before
    assert ask(placeholders) == (during[0], 2 * BLOCK_SIZE)
    # Nor does a nonce read the prefix that chat has just cached.
    checks.assert_matches_oracle(server, oracle, [1], seq_len=70)


def test_a_chat_client_cannot_make_a_nonce(server, oracle):
    forged = {"poc": ["block", 7, [1], 1, 1, [1]]}
    body = server.completion(checks.PROMPT, 2, vllm_xargs={"poc": "block"}, **forged)
    steps = server.metric("vllm:poc_steps_total")
    reply = server.ok("/v1/completions", body)
    assert reply["choices"][0]["token_ids"] == oracle.greedy(checks.PROMPT, 2)
    assert server.metric("vllm:poc_steps_total") == steps


def test_nonces_move_the_iteration_counter_and_none_of_chats_metrics(server):
    chat_metrics = [
        "vllm:time_to_first_token_seconds_count",
        "vllm:e2e_request_latency_seconds_count",
        "vllm:request_success_total",
        "vllm:prompt_tokens_total",
        "vllm:prefix_cache_queries_total",
    ]
    before = [server.metric(name) for name in chat_metrics]
    iterations = server.metric("vllm:iteration_tokens_total_count")
    nonces = server.metric("vllm:poc_nonces_total")
    server.generate(range(3))
    assert [server.metric(name) for name in chat_metrics] == before
    assert server.metric("vllm:iteration_tokens_total_count") > iterations
    assert server.metric("vllm:poc_nonces_total") == nonces + 3


def test_the_api_key_guards_every_route(server):
    paths = server.get("/openapi.json").json()["paths"]
    routes = [(m, path) for path in paths if path.startswith(POW) for m in paths[path]]
    assert len(routes) == 6
    for method, path in routes:
        assert (
            requests.request(method, server.url + path, timeout=60).status_code == 401
        )


def test_a_caller_that_disconnects_frees_the_engine(server):
    body = server.body(nonces=list(range(5000)), wait=True)
    with pytest.raises(requests.Timeout):
        server.post(f"{POW}/generate", body, timeout=1)
    wait_until(lambda: server.metric("vllm:poc_queued_nonces") == 0, 10)
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0, 10)
