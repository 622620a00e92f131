"""A switch's order and its failures, on a pretend engine with two ranks."""

import asyncio
from functools import wraps
from types import SimpleNamespace

import pytest

from vllm.config.perturb import PerturbConfig
from vllm.exceptions import GracefulHTTPError
from vllm.fork.access import Access, State, Use
from vllm.perturb.errors import Failure, Refusal
from vllm.perturb.service.engine import ServedEngine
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
    "low_rank": [],
    "samples": {},
    "is_narrow": False,
}


class PretendEngine:
    def __init__(self):
        self.vllm_config = SimpleNamespace(
            perturb_config=PerturbConfig(journal="off"),
            model_config=SimpleNamespace(model="model", dtype="float32"),
            parallel_config=SimpleNamespace(tensor_parallel_size=2),
        )
        self.is_updated = False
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
        if method == "is_updated":
            return {"result": self.is_updated and rank == 0}
        self.is_updated &= method != "adopt"
        return {"result": {"describe": DESCRIPTION, "adopt": [7]}.get(method, 1)}

    async def call_utility_all_async(self, method, *args):
        await asyncio.sleep(0)
        if method == "collective_rpc":
            return [[self._rank(rank, *args[2])] for rank in range(2)]
        if self._fails(method):
            raise RuntimeError("busy")
        if method == "set_weight_version":
            self.version = args[0]
        return [self.version] * 2


def with_switcher(test):
    def run(**arguments):
        async def main():
            engine = PretendEngine()
            served = ServedEngine(engine)
            await served.start()
            await asyncio.wait_for(test(engine, served, **arguments), 60)

        asyncio.run(main())

    run = wraps(test)(run)
    del run.__wrapped__
    return run


def put(served, *terms):
    return asyncio.ensure_future(served.switch(served.switcher.switch, lambda _: terms))


def admit(engine):
    return Access.of(engine).admit(Use.INFERENCE)


def store_base(served):
    return served.switch(served.switcher.store_base)


async def until(condition):
    for _ in range(1000):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise AssertionError("the condition never came true")


@with_switcher
async def test_waiting_requests_get_in_between_two_switches(engine, served):
    async def request():
        await admit(engine)
        return list(engine.ranks)

    engine.running["old"] = None
    first, second = put(served, A), put(served, B)
    await until(lambda: State.SWITCHING in Access.of(engine).states)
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
async def test_a_failure_half_way_leaves_the_previous_state(engine, served):
    version = (await put(served, A))["weight_version"]
    for failing in ("write", "reset_encoder_cache", "set_weight_version"):
        engine.failures = [failing]
        with pytest.raises(Failure, match="previous weights are being served"):
            await put(served, B)
        assert engine.ranks == [[(1, 0.5)]] * 2
        assert (served.switcher.terms, engine.version) == ((A,), version)
        await admit(engine)


@with_switcher
async def test_a_busy_prefix_cache_is_tried_again(engine, served):
    engine.failures = ["reset_prefix_cache"] * 2
    await put(served, A)
    assert not engine.failures


@with_switcher
async def test_weights_that_cannot_be_put_back_serve_nothing(engine, served):
    engine.failures = ["write", "write"]
    with pytest.raises(Failure, match="undoing it failed too"):
        await put(served, A)
    with pytest.raises(GracefulHTTPError, match="switch failed"):
        await admit(engine)
    with pytest.raises(Refusal, match="switch failed"):
        await store_base(served)
    with pytest.raises(PocError, match="perturbed"):
        ServedWeights(engine).require_checkpoint("a round")
    await put(served)
    await admit(engine)


@with_switcher
async def test_a_half_adopted_update_is_never_switched_from(engine, served):
    await put(served, A)
    engine.is_updated, engine.failures = True, ["adopt"]
    with pytest.raises(Failure, match="out of memory"):
        await store_base(served)
    with pytest.raises(Refusal, match="POST /store_base"):
        await put(served)
    await store_base(served)
    await put(served)
    with pytest.raises(PocError, match="perturbed"):
        ServedWeights(engine).require_checkpoint("a round")


@with_switcher
async def test_the_version_is_read_during_a_switch(engine, served):
    engine.version, engine.running["old"] = "step-5", None
    switch = put(served, A)
    await until(lambda: State.SWITCHING in Access.of(engine).states)
    engine.get_weight_version = None  # A real one would not answer until the end.
    assert (await served.version())["weight_version"] == "step-5"
    assert (await served.recipe()).terms == []
    engine.running.clear()
    await switch


@with_switcher
async def test_a_cancelled_caller_does_not_stop_the_switch(engine, served):
    engine.running["old"] = None
    call = put(served, A)
    await until(lambda: State.SWITCHING in Access.of(engine).states)
    call.cancel()
    engine.running.clear()
    await admit(engine)
    assert engine.version == (await served.version())["weight_version"] != "default"


@with_switcher
async def test_a_request_that_never_ends_does_not_block_the_rest(engine, served):
    engine.vllm_config.perturb_config.drain_timeout = 0.02
    engine.running["endless"] = None
    with pytest.raises(Refusal, match="--perturb-drain-timeout"):
        await put(served, A)
    await admit(engine)
    assert engine.ranks == [[], []]


@with_switcher
async def test_the_version_names_the_weights(engine, served):
    async def version(*terms):
        return (await put(served, *terms))["weight_version"]

    nothing = Term(seed=3, sigma=0)
    assert await version(nothing) == "default"
    names = [await version(*terms) for terms in ([B], [A, B], [A])]
    assert len({"default", *names}) == 4
    assert await version(A, nothing) == names[2]
    await store_base(served)
    assert await version() == names[2]
    assert await version(B) not in names
    await put(served)
    with pytest.raises(PocError, match=names[2]):
        ServedWeights(engine).require_checkpoint("a round")


@with_switcher
async def test_the_stack_has_a_limit(engine, served):
    await put(served, *[A] * MAX_TERMS)
    with pytest.raises(Refusal, match="are stacked"):
        await served.switch(served.switcher.switch, lambda terms: [*terms, A])
