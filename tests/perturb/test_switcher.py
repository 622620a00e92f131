"""A switch's order and its failures, on a pretend engine with two ranks."""

import asyncio
from functools import wraps
from types import SimpleNamespace

import pytest

from vllm.config.perturb import PerturbConfig
from vllm.exceptions import GracefulHTTPError
from vllm.perturb.service.switcher import Switcher
from vllm.perturb.state import MAX_TERMS, Term
from vllm.poc.service.errors import PocError
from vllm.poc.service.weights import ServedWeights

A, B = Term(seed=1, sigma=0.5), Term(seed=2, sigma=0.25, negate=True)
DESCRIPTION = {
    "names": ["w"],
    "touched": ["w"],
    "same_as": {},
    "computed": [],
    "num_elements": 4,
}


class PretendEngine:
    def __init__(self):
        self.vllm_config = SimpleNamespace(perturb_config=PerturbConfig())
        self.running = {}
        self.output_processor = SimpleNamespace(request_states=self.running)
        self.engine_core = self
        self.ranks = [[], []]
        self.version = "default"
        self.failures = []  # The calls that fail next, in order.

    async def is_paused(self):
        return False

    async def get_weight_version(self):
        return self.version

    def _fails(self, method):
        return self.failures[:1] == [method] and self.failures.pop(0)

    def _rank(self, rank, method, *args):
        if rank == 1 and self._fails(method):
            return {"error": "out of memory"}
        if method == "write":
            self.ranks[rank] = args[0]
        return {"result": DESCRIPTION if method == "describe" else 1}

    async def call_utility_all_async(self, method, *args):
        await asyncio.sleep(0)
        if method == "collective_rpc":
            return [[self._rank(rank, *args[2])] for rank in range(2)]
        if self._fails(method):
            raise RuntimeError("busy")
        if method == "set_weight_version":
            self.version = args[0]
        return [True, True]


def with_switcher(test):
    def run(**arguments):
        async def main():
            engine = PretendEngine()
            switcher = Switcher(engine, lambda: False)
            await switcher.start()
            await asyncio.wait_for(test(engine, switcher, **arguments), 60)

        asyncio.run(main())

    run = wraps(test)(run)
    del run.__wrapped__
    return run


def put(switcher, *terms):
    return asyncio.ensure_future(switcher.switch(lambda _: terms))


async def until(condition):
    for _ in range(1000):
        if condition():
            return
        await asyncio.sleep(0)
    raise AssertionError("the condition never came true")


@with_switcher
async def test_waiting_requests_get_in_between_two_switches(engine, switcher):
    async def request():
        await switcher.admit()
        return list(engine.ranks)

    engine.running["old"] = None
    first, second = put(switcher, A), put(switcher, B)
    await until(lambda: switcher.is_switching)
    waiting = asyncio.create_task(request())
    await asyncio.sleep(0.02)
    assert not waiting.done()
    assert engine.ranks == [[], []]
    with pytest.raises(PocError, match="being switched"):
        ServedWeights(engine).require_checkpoint("a round")
    engine.running.clear()
    assert await waiting == [[(1, 0.5)]] * 2
    await asyncio.gather(first, second)
    assert engine.ranks == [[(2, -0.25)]] * 2


@with_switcher
async def test_a_failure_half_way_leaves_the_previous_state(engine, switcher):
    version = (await put(switcher, A))["weight_version"]
    for failing in ("write", "reset_encoder_cache", "set_weight_version"):
        engine.failures = [failing]
        with pytest.raises(
            GracefulHTTPError, match="previous weights are being served"
        ):
            await put(switcher, B)
        assert engine.ranks == [[(1, 0.5)]] * 2
        assert (switcher.state.terms, engine.version) == ((A,), version)
        await switcher.admit()


@with_switcher
async def test_a_busy_prefix_cache_is_tried_again(engine, switcher):
    engine.failures = ["reset_prefix_cache"] * 2
    await put(switcher, A)
    assert not engine.failures


@with_switcher
async def test_weights_that_cannot_be_put_back_serve_nothing(engine, switcher):
    engine.failures = ["write", "write"]
    with pytest.raises(GracefulHTTPError, match="undoing it failed too"):
        await put(switcher, A)
    for refused in (switcher.admit, switcher.store_base):
        with pytest.raises(GracefulHTTPError, match="switch failed"):
            await refused()
    with pytest.raises(PocError, match="perturbed"):
        ServedWeights(engine).require_checkpoint("a round")
    await put(switcher)
    await switcher.admit()


@with_switcher
async def test_a_half_stored_base_is_never_served(engine, switcher):
    await put(switcher, A)
    engine.failures = ["store"]
    with pytest.raises(GracefulHTTPError, match="out of memory"):
        await switcher.store_base()
    with pytest.raises(GracefulHTTPError, match="repeat it"):
        await put(switcher)
    await switcher.store_base()
    await put(switcher)


@with_switcher
async def test_a_cancelled_caller_does_not_stop_the_switch(engine, switcher):
    call = put(switcher, A)
    await until(lambda: engine.ranks[0])
    call.cancel()
    await switcher.admit()
    assert engine.version == switcher.version != "default"


@with_switcher
async def test_a_request_that_never_ends_does_not_block_the_rest(engine, switcher):
    engine.vllm_config.perturb_config.drain_timeout = 0.02
    engine.running["endless"] = None
    with pytest.raises(GracefulHTTPError, match="--perturb-drain-timeout"):
        await put(switcher, A)
    await switcher.admit()
    assert engine.ranks == [[], []]


@with_switcher
async def test_the_version_names_the_weights(engine, switcher):
    async def version(*terms):
        return (await put(switcher, *terms))["weight_version"]

    nothing = Term(seed=3, sigma=0)
    assert await version(nothing) == "default"
    names = [await version(*terms) for terms in ([B], [A, B], [A])]
    assert len({"default", *names}) == 4
    assert await version(A, nothing) == names[2]
    await switcher.store_base()
    assert await version() == names[2]
    assert await version(B) not in names
    await put(switcher)
    with pytest.raises(PocError, match=names[2]):
        ServedWeights(engine).require_checkpoint("a round")


@with_switcher
async def test_the_stack_has_a_limit(engine, switcher):
    await put(switcher, *[A] * MAX_TERMS)
    with pytest.raises(GracefulHTTPError, match="are stacked"):
        await switcher.switch(lambda terms: [*terms, A])
