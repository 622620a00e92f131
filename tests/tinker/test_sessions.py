"""The bounds and the expiry of sessions and futures, on a clock that the test turns."""

import asyncio
from functools import wraps

import pytest

from vllm.tinker import futures, sessions
from vllm.tinker.errors import SampleError


class Store:
    def __init__(self):
        self.now = 0.0
        self.futures = futures.Futures(lambda: self.now)
        self.sessions = sessions.Sessions(self.futures, lambda: self.now)
        self.session = self.sessions.create()

    async def start(self, name, result=None, num_samples=1, session=None, prompt_len=1):
        """Returns the work: finished with `result`, or else pending."""
        work = asyncio.get_running_loop().create_future()
        if result is not None:
            work.set_result(result)
        self.futures.start(
            name,
            lambda: work,
            session_id=session or self.session,
            digest=b"",
            num_samples=num_samples,
            prompt_len=prompt_len,
        )
        await asyncio.sleep(0)
        return work

    def wait(self, seconds):
        self.now += seconds
        self.sessions.sweep()


@pytest.fixture
def store():
    return Store()


def on_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def refused(status):
    return pytest.raises(SampleError, check=lambda error: error.status == status)


@on_a_loop
async def test_a_poll_waits_for_the_result_and_can_be_repeated(store):
    work = await store.start("a")
    assert await store.futures.collect("a", 0.01) is None
    asyncio.get_running_loop().call_later(0.01, work.set_result, b"done")
    assert await store.futures.collect("a", 60) == b"done"
    assert await store.futures.collect("a", 60) == b"done"


@on_a_loop
async def test_a_poll_that_is_abandoned_leaves_the_work_running(store):
    work = await store.start("a")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(store.futures.collect("a", 60), 0.01)
    assert not work.done()


@on_a_loop
async def test_futures_expire_unless_they_are_polled(store):
    polled, forgotten = await store.start("polled"), await store.start("forgotten")
    await store.start("finished", b"done")
    store.wait(futures.IDLE_S - 1)
    await store.futures.collect("polled", 0)
    assert not forgotten.done()
    store.wait(2)
    assert forgotten.cancelled()
    assert not polled.done()
    with refused(410):
        await store.futures.collect("finished", 0)


@on_a_loop
async def test_pending_samples_are_bounded_until_they_end_or_are_dropped(store):
    everything = futures.MAX_PENDING_SAMPLES
    work = await store.start("a", num_samples=everything)
    with refused(429):
        await store.start("b")
    work.set_result(b"")
    await store.futures.collect("a", 60)
    await store.start("b", num_samples=everything)
    store.futures.drop("a")
    with refused(429):
        await store.start("c")
    store.futures.drop("b")
    await store.start("c", num_samples=everything)


@on_a_loop
async def test_pending_prompts_are_bounded_but_any_one_can_run(store):
    await store.start("a", num_samples=2, prompt_len=futures.MAX_PENDING_TOKENS)
    with refused(429):
        await store.start("b")
    store.futures.drop("a")
    await store.start("b")
    await store.start("c")


@pytest.mark.parametrize("bound", [("MAX_FUTURES", 2), ("MAX_RESULT_BYTES", 8)])
@on_a_loop
async def test_only_collected_results_make_room(store, monkeypatch, bound):
    monkeypatch.setattr(futures, *bound)
    await store.start("a", b"aaaa")
    await store.start("b", b"bbbb")
    with refused(429):
        await store.start("c")
    await store.futures.collect("b", 0)
    await store.start("c")
    assert await store.futures.collect("a", 0) == b"aaaa"
    with refused(410):
        await store.futures.collect("b", 0)


@on_a_loop
async def test_ending_a_session_cancels_its_samples_alone(store):
    ours = await store.start("a")
    theirs = await store.start("b", session=store.sessions.create())
    store.sessions.end({store.session})
    assert ours.cancelled()
    assert not theirs.done()


def test_a_session_lives_while_it_is_used(store):
    idle = store.sessions.create_sampling(store.sessions.create(), 0, "model")
    used = store.sessions.create_sampling(store.session, 0, "org/model:tag")
    for _ in range(3):
        store.wait(sessions.IDLE_S - 1)
        assert store.sessions.use_sampling(used) == (store.session, "org/model:tag")
    with refused(410):
        store.sessions.use_sampling(idle)


def test_sessions_are_bounded_until_they_expire(store):
    for _ in range(sessions.MAX_SESSIONS - 1):
        store.sessions.create()
    with refused(429):
        store.sessions.create()
    store.wait(sessions.IDLE_S + 1)
    store.sessions.use(store.sessions.create())
