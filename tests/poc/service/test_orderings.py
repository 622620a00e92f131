"""A stop ends all that was asked for before it, and nothing that is asked after it."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import requests

from tests.support.client import POW
from tests.support.receiver import wait_until

ASKS = {
    "round": ("init/generate", {}),
    "waited": ("generate", {"nonces": [1], "wait": True}),
    "queued": ("generate", {"nonces": [1]}),
}


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def ask_during_a_long_step(node, pool, kind, **more):
    route, fields = ASKS[kind]
    node.engine.responds.clear()
    before = node.engine.num_asking
    reply = pool.submit(node.post, f"{POW}/{route}", node.body(**fields, **more))
    wait_until(lambda: node.engine.num_asking > before)
    return reply


def assert_was_stopped(node, reply):
    assert (reply.status_code, "/stop" in reply.text) == (409, True)
    assert node.status()["status"] == "IDLE"
    assert not node.engine.paths


@pytest.mark.parametrize("kind", ["round", "waited"])
def test_a_stop_ends_a_request_that_waits_for_the_engine(node, pool, kind):
    reply = ask_during_a_long_step(node, pool, kind)
    node.stop()
    node.engine.responds.set()
    assert_was_stopped(node, reply.result())


@pytest.mark.parametrize("kind", ASKS)
def test_a_stop_ends_a_request_whose_body_is_still_arriving(node, pool, kind):
    route, fields = ASKS[kind]
    text, begun, stopped = json.dumps(node.body(**fields)).encode(), Event(), Event()

    def slowly():
        yield text[:9]
        begun.set()
        stopped.wait()
        yield text[9:]

    reply = pool.submit(requests.post, f"{node.url}{POW}/{route}", data=slowly())
    begun.wait()
    node.status()  # By now the server has begun the earlier request.
    node.stop()
    stopped.set()
    assert_was_stopped(node, reply.result())


def test_the_round_that_follows_a_stop_is_the_one_that_runs(node, pool):
    first = ask_during_a_long_step(node, pool, "round", block_hash="first")
    node.stop()
    second = ask_during_a_long_step(node, pool, "round", block_hash="second")
    node.engine.responds.set()
    assert (first.result().status_code, second.result().status_code) == (409, 200)
    assert node.status()["config"]["block_hash"] == "second"


def test_of_two_rounds_that_wait_together_one_runs(node, pool):
    replies = [ask_during_a_long_step(node, pool, "round") for _ in range(2)]
    node.engine.responds.set()
    assert sorted(reply.result().status_code for reply in replies) == [200, 409]
    node.stop()
    wait_until(lambda: not node.engine.requests)
