import pytest

from tests.support.client import POW
from tests.support.receiver import wait_until
from vllm.poc import artifacts, seeds

DECODE = {"decode": True, "max_tokens": 3}


def count(node, verdict, kind="vote"):
    return node.metric("vllm:poc_validations_total", kind=kind, verdict=verdict)


def lines(log):
    return [
        line for line in log().splitlines() if line.startswith(("PoC vo", "PoC ch"))
    ]


def test_a_vote_leaves_one_line_and_its_distances(node, receiver, log):
    found = node.generate(range(10))
    [vector] = artifacts.decode([found[0]["vector_b64"]], 12)
    found[0] = artifacts.encode(0, vector + 0.35 / 12**0.5)
    found[1]["vector_b64"] = "malformed"
    node.validate(found, url=receiver.url, stat_test={"p_mismatch": 0.1})
    assert lines(log) == [
        "PoC vote on 'key' at height 7: honest; 2 of 10 beyond 0.02, 0 excluded, "
        "p_value 0.264, median distance 0, largest 0.35"
    ]
    assert (count(node, "honest"), count(node, "fraud")) == (1, 0)
    assert node.metric("vllm:poc_validated_nonces_total", outcome="mismatch") == 2
    name = "vllm:poc_validation_distance_bucket"
    within = [node.metric(name, le=bound) for bound in ("0.3", "0.41", "+Inf")]
    assert within == [8, 9, 9]


def test_margins_are_counted_and_a_check_is_no_vote(serve, log):
    node = serve(hidden_size=256)
    found = node.generate(range(4), **DECODE)
    found[2]["k_points_steps"][1] ^= 4
    assert node.validate(found, **DECODE)["fraud_detected"]
    assert (count(node, "fraud", "check"), count(node, "fraud")) == (1, 0)
    total = node.metric("vllm:poc_validation_margin_sum", kind="check")
    assert total == pytest.approx(0.04)
    assert lines(log)[0].endswith("median margin 0, largest 0.04")


def test_voting_against_several_provers_in_a_row_is_pointed_out(node, receiver, log):
    found = node.generate(range(4))
    for prover in "a", "b", "key", "a", "a", "b", "line\nbreak", "d":
        node.validate(found, url=receiver.url, public_key=prover)
    assert ["selftest" in line for line in lines(log)] == [False] * 6 + [True] * 2
    assert "'line\\nbreak'" in lines(log)[6]
    assert (count(node, "honest"), count(node, "fraud")) == (1, 7)


def test_votes_that_count_for_nobody_are_counted_too(node, receiver, log):
    found = node.generate(range(2))
    node.engine.non_finite.add(seeds.pick_seed("block", "key", 0, 12))
    for part in found, found[:1]:
        node.result(node.validate(part, wait=False, url=receiver.url)["request_id"])
    node.engine.held = True
    node.validate(found, wait=False, url=receiver.url)
    node.ok(f"{POW}/stop")
    wait_until(lambda: len(lines(log)) == 3)
    assert [count(node, v) for v in ("abstained", "failed", "cancelled")] == [1, 1, 1]
