"""The production GPU runner, async scheduling and our Triton kernels, interpreted."""

import pytest

from tests.support import checks
from tests.support.client import CHALLENGE
from tests.support.data import SMOLLM2, TOLERANCE
from tests.support.oracle import Oracle, worst_distance
from tests.support.server import INTERPRETED, ONE_PROCESS, Server


@pytest.fixture(scope="module")
def server(served_on_gpu_runner):
    return served_on_gpu_runner


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return Oracle(tiny_model("qwen3"))


def test_it_is_the_gpu_runner_with_two_steps_in_flight(server):
    assert "PoC runs on CPUModelRunner with Triton kernels" in server.log
    assert "AsyncPocScheduler" in server.log
    server.generate(range(4))
    assert server.metric("vllm:poc_steps_overlapped_total") > 0


@pytest.mark.parametrize("stronger", [False, True])
def test_batched_and_chunked_nonces_match_the_oracle(server, oracle, stronger):
    checks.assert_matches_oracle(server, oracle, [4, 0, 7], poc_stronger_rng=stronger)
    checks.assert_matches_oracle(
        server, oracle, [1, 2], seq_len=1, poc_stronger_rng=stronger
    )


def test_mining_beside_chat(server, oracle, receiver):
    checks.assert_mines_beside_chat(server, oracle, receiver)


def test_preemption(server, oracle):
    checks.assert_survives_preemption(server, oracle, seq_len=130)


def test_the_placeholder_prompt_gets_none_of_a_nonces_kv(server, oracle):
    artifacts = server.generate([0], seq_len=40)
    assert server.greedy([0] * 40, 4) == oracle.greedy([0] * 40, 4)
    assert worst_distance(server.generate([0], seq_len=40), artifacts) < TOLERANCE
    assert (
        worst_distance(artifacts, oracle.artifacts([0], **CHALLENGE | {"seq_len": 40}))
        < TOLERANCE
    )


@pytest.mark.slow
def test_smollm2_gives_the_networks_artifact():
    case = min(SMOLLM2["cases"], key=lambda case: case["seq_len"])
    challenge = {key: value for key, value in case.items() if key != "artifacts"}
    expected = case["artifacts"][:1]
    with Server(
        SMOLLM2["model"],
        "--enable-poc",
        "--poc-step-tokens=20",
        env=INTERPRETED | ONE_PROCESS,
    ) as real:
        ours = real.generate([expected[0]["nonce"]], **challenge)
    assert worst_distance(ours, expected) < TOLERANCE
