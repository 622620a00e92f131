"""The self-check steps around faults, on upstream's GPU runner with recorded graphs."""

from unittest.mock import patch

import pytest

from tests.support import checks, restart, tiny_models
from tests.support.oracle import Oracle
from tests.support.receiver import wait_until
from tests.support.server import INSPECTED, INTERPRETED, Server

pytestmark = pytest.mark.slow

CHAIN = {"seq_len": 2, "max_tokens": 1}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    # One layer for each rank.
    with patch.dict(tiny_models._COMMON, num_hidden_layers=2, num_key_value_heads=1):
        model = tiny_models.save("minimax_m2", tmp_path_factory.mktemp("m") / "model")
    flags = ["--enable-poc", "--worker-cls=tests.support.faults.FaultyWorker"]
    flags += [restart.FLAG, "--self-check=on"]
    flags += ["--poc-step-tokens=24", "--max-num-batched-tokens=32", "--block-size=32"]
    flags += ["--pipeline-parallel-size=2"]
    env = INSPECTED | INTERPRETED | {"TAPED_PIECES": "breakable"}
    with Server(model, *flags, env=env) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.rpc("repair")


def paths(server):
    return server.path("prefill"), server.path("decode")


def last_report(server):
    return [line for line in server.log.splitlines() if "PoC self-check," in line][-1]


def assert_is_right(server):
    """At sizes that the fast path would run in graphs."""
    oracle = Oracle(server.model)
    checks.assert_matches_oracle(server, oracle, [3], seq_len=6)
    mined = server.generate([1], decode=True, **CHAIN)
    checks.assert_chains_are_the_oracles(oracle, mined, **CHAIN)


def test_a_sound_server_starts_on_the_fast_path(server):
    assert paths(server) == ("fast", "fast")


def test_a_fault_that_begins_in_service_is_caught_after_the_round(server, receiver):
    server.rpc("inject", "stale_block_hash", "0")
    with server.mining(url=receiver.url, seq_len=4):
        wait_until(lambda: server.num_mined() >= 4, 300)
    wait_until(lambda: server.path("prefill") == "eager", 300)
    failed = {"subject": "round", "outcome": "failed"}
    assert server.metric("vllm:poc_self_checks_total", **failed) == 1
    checks.assert_matches_oracle(server, Oracle(server.model), [3], seq_len=6)


@pytest.mark.parametrize(
    ("fault", "ranks", "expected", "cause"),
    [
        ("stale_block_hash", "01", ("eager", "eager"), "a CUDA graph does not give"),
        ("stale_route_seeds", "01", ("eager", "eager"), "a CUDA graph does not give"),
        ("skipped_reflection", "1", ("eager", "eager"), "nonces beyond"),
        ("wrong_at_large_sizes", "1", ("plain", "plain"), "twin: reflect on rank 1)"),
        # The decode scheme's probe is small here, and fits a graph.
        ("wrong_last_rows", "1", ("plain", "fast"), "nonces beyond"),
        ("wrong_pick_order", "01", ("plain", "fast"), "twin: project on rank 0"),
    ],
)
def test_start_up_steps_around(server, fault, ranks, expected, cause):
    """The second rank has the last layer."""
    server.rpc("inject", fault, ranks)
    server.ok("/start")
    assert paths(server) == expected
    assert cause in last_report(server)
    assert_is_right(server)
