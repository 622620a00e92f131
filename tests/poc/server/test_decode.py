"""The decode scheme on both model runners."""

import pytest

from tests.support import checks
from tests.support.oracle import Oracle
from tests.support.receiver import wait_until

SHAPE = {"seq_len": 5, "max_tokens": 4}


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return Oracle(tiny_model("qwen3"))


def test_points_and_margins_are_the_oracles(either_runner, oracle):
    checks.assert_decodes_like_the_oracle(either_runner, oracle, [3, 0], **SHAPE)


def test_a_chain_survives_preemption(either_runner, oracle, served):
    max_tokens = 100 if either_runner is served else 12
    checks.assert_chain_survives_preemption(either_runner, oracle, max_tokens)


def test_margins_are_collected_across_chunks(served, oracle):
    shape = {"seq_len": 20, "max_tokens": 50}
    checks.assert_decodes_like_the_oracle(served, oracle, [0, 1], **shape)


def test_other_work_gets_in_during_a_round(served, oracle, receiver):
    shape = {"seq_len": 3, "max_tokens": 9}
    with served.mining(url=receiver.url, scheme="decode", batch_size=0, **shape):
        wait_until(served.num_mined, 300)
        assert served.status()["config"]["max_tokens"] == 9
        checks.assert_decodes_like_the_oracle(served, oracle, [8, 9], **SHAPE)
        checks.assert_decodes_like_the_oracle(
            served, oracle, [8], block_hash="b", **SHAPE
        )
        checks.assert_matches_oracle(served, oracle, [1, 2])
        assert served.greedy(checks.PROMPT, 6) == oracle.greedy(checks.PROMPT, 6)
    wait_until(receiver.artifacts)
    checks.assert_chains_are_the_oracles(oracle, receiver.artifacts()[:12], **shape)


def test_each_nonce_can_have_reflections_of_its_own(served, oracle):
    shape = SHAPE | {"per_nonce_reflection": True}
    checks.assert_decodes_like_the_oracle(served, oracle, [3, 0], **shape)
    own, shared = (served.generate([3, 0], decode=True, **s) for s in (shape, SHAPE))
    assert own != shared


def test_steps_outside_a_graph_are_counted_as_such(either_runner):
    before = either_runner.metric("vllm:poc_graph_steps_total", graph="none")
    either_runner.generate([0], decode=True, **SHAPE)
    after = either_runner.metric("vllm:poc_graph_steps_total")
    assert after - before == SHAPE["max_tokens"] + 1


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_a_validation_goes_on_after_a_pause(served, mode):
    shape = {"decode": True, "seq_len": 5, "max_tokens": 30}
    honest = served.generate(range(6), **shape)
    steps = served.metric("vllm:poc_steps_total")
    ids = [served.validate(honest, wait=False, **shape)["request_id"]]
    wait_until(lambda: served.metric("vllm:poc_steps_total") > steps)
    served.ok(f"/pause?mode={mode}")
    try:
        ids.append(served.validate(honest, wait=False, **shape)["request_id"])
        assert served.poll(ids[1])["status"] in ("queued", "running")
    finally:
        served.ok("/resume")
    for verdict in map(served.result, ids):
        assert (verdict["n_total"], verdict["n_mismatch"]) == (6, 0)
