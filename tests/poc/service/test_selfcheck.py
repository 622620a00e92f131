"""The self-check's decisions, on a pretend engine whose paths can be made wrong."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.client import POW
from tests.support.receiver import wait_until

DECODE = {"decode": True, "max_tokens": 6}
SCHEMES = {"prefill": {}, "decode": DECODE}


def wrong(nonce, values):
    return values[::-1] + 0.1


def not_finite(nonce, values):
    return values * np.nan


def fickle(nonce, values, rng=np.random.default_rng(0)):  # noqa: B008
    return rng.normal(size=len(values))


@pytest.fixture
def start(serve):
    def with_faults(path="fast", **faults):
        return serve(
            hidden_size=256,
            self_check="on",
            prepare=lambda engine: engine.faults.update(faults),
            path=path,
        )

    return with_faults


def num_checks(node, subject, **labels):
    return node.metric("vllm:poc_self_checks_total", subject=subject, **labels)


def mine(node, receiver, **fields):
    with node.mining(url=receiver.url, **fields):
        wait_until(lambda: node.num_mined() >= 200)


@pytest.mark.parametrize(
    ("faults", "path", "words"),
    [
        ({}, "fast", "runs on fast, as it agrees with the plain path"),
        ({"fast": wrong}, "eager", "runs on eager, as fast differs"),
        ({"fast": not_finite}, "eager", "runs on eager, as fast differs"),
        ({"fast": wrong, "eager": fickle}, "plain", ", and eager differs"),
        ({"path": "eager"}, "eager", "runs on eager, as it agrees"),
    ],
)
def test_it_starts_on_the_fastest_right_path(start, log, faults, path, words):
    node = start(**faults)
    [line] = [line for line in log().splitlines() if "self-check" in line]
    assert line.count(words) == 2
    for scheme, fields in SCHEMES.items():
        assert node.path(scheme) == path
        node.engine.paths.clear()
        node.generate([1], **fields)
        assert node.engine.paths == [path]
    assert node.metric("vllm:poc_nonces_total") == 2


@pytest.mark.parametrize(
    ("fault", "cause"), [(not_finite, "not finite"), (fickle, "not repeatable")]
)
def test_without_a_right_path_work_is_refused_and_chat_goes_on(start, fault, cause):
    node = start(fast=fault, eager=fault, plain=fault)
    for scheme, fields in SCHEMES.items():
        assert node.path(scheme) is None
        for route in ("init/generate", "generate"):
            reply = node.post(f"{POW}/{route}", node.body(nonces=[1], **fields))
            assert (reply.status_code, cause in reply.text) == (503, True)
    assert node.post("/v1/completions").status_code == 200


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_rounds_sample_is_checked_and_exported(start, receiver, scheme):
    node = start()
    mine(node, receiver, **SCHEMES[scheme])
    wait_until(lambda: num_checks(node, "round", scheme=scheme, outcome="passed"))
    name = "vllm:poc_self_check_" + ("margin" if scheme == "decode" else "distance")
    assert node.metric(f"{name}_bucket", le="0.005") == node.metric(f"{name}_count") > 0
    assert node.path(scheme) == "fast"


def test_a_fault_that_begins_in_service_costs_that_scheme_its_path(start, receiver):
    node = start()
    node.engine.faults["fast"] = wrong
    mine(node, receiver)
    wait_until(lambda: node.path("prefill") == "eager")
    assert num_checks(node, "round", scheme="prefill", outcome="failed") == 1
    assert node.path("decode") == "fast"


def test_a_round_that_gives_only_nan_costs_its_path_too(start):
    node = start()
    node.engine.faults["fast"] = not_finite
    with node.mining():
        wait_until(lambda: node.metric("vllm:poc_non_finite_vectors_total"))
    wait_until(lambda: node.path("prefill") == "eager")


def test_a_check_gives_way_to_a_vote_and_goes_on_after_it(start, receiver):
    node = start()
    engine, honest = node.engine, node.generate(range(3))

    def probes():
        return {r.poc.way.is_probe for r in list(engine.requests.values())}

    with node.mining(url=receiver.url):
        wait_until(lambda: node.num_mined() >= 50)
        engine.held = True
    wait_until(lambda: probes() == {True})
    with ThreadPoolExecutor() as pool:
        vote = pool.submit(node.validate, honest)
        wait_until(lambda: probes() == {False})
        engine.held = False
        assert vote.result()["n_mismatch"] == 0
    wait_until(lambda: num_checks(node, "round", outcome="passed"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_honest_vote_runs_each_nonce_once(start, scheme):
    node, fields = start(), SCHEMES[scheme]
    honest = node.generate(range(20), **fields)
    node.engine.paths.clear()
    assert node.validate(honest, **fields)["n_mismatch"] == 0
    assert node.engine.paths == ["fast"] * 20


@pytest.mark.parametrize("fault", [wrong, not_finite])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_wrong_fast_path_convicts_nobody_and_is_left(start, scheme, fault):
    node, fields = start(), SCHEMES[scheme]
    honest = node.generate(range(20), **fields)
    node.engine.faults["fast"] = fault
    verdict = node.validate(honest, **fields)
    assert (verdict["n_total"], verdict["n_mismatch"]) == (20, 0)
    assert not verdict["fraud_detected"]
    wait_until(lambda: node.path(scheme) == "eager")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fraud_is_confirmed_on_no_more_nonces_than_it_takes(start, scheme):
    node, fields = start(), SCHEMES[scheme]
    forged = node.generate(range(100), public_key="another", **fields)
    node.engine.paths.clear()
    test = {"p_mismatch": 0.1, "fraud_threshold": 0.01, "dist_threshold": 0.005}
    verdict = node.validate(forged, stat_test=test, **fields)
    assert (verdict["n_mismatch"], verdict["fraud_detected"]) == (100, True)
    # Of 100 nonces, 19 mismatches are the fewest with a p-value under 0.01.
    assert 19 <= node.engine.paths.count("plain") < 25
    assert node.path(scheme) == "fast"


def test_one_pass_validates_only_where_it_takes_under_a_third_of_the_room(serve):
    def prepare(engine):
        engine.stepwise_error = 0.004  # The check counts it twice.

    node = serve(hidden_size=256, self_check="on", prepare=prepare)
    honest = node.generate([0], **DECODE)
    for threshold, num_steps in [(0.025, 1), (0.023, 7)]:
        node.engine.max_tokens.clear()
        node.validate(honest, stat_test={"dist_threshold": threshold}, **DECODE)
        assert node.engine.max_tokens == [num_steps]
