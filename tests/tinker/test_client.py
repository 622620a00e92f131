"""The client against two HTTP servers, whose replies the tests script."""

import asyncio
import gc
import warnings
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer

from tests.tinker.support import generate_reply, payload, tokens_of
from vllm.tinker import RemoteInferenceClient, SampleError
from vllm.tinker import client as client_module


class Backend:
    """Answers with its own number, once it has played its script."""

    def __init__(self, number):
        self.number = number
        self.script = []
        self.seen = []
        self.hung_up = asyncio.Event()
        app = web.Application()
        app.router.add_post("/inference/v1/generate", self.generate)
        self.server = HttpServer(app, host="127.0.0.1")

    @property
    def url(self):
        return str(self.server.make_url("/"))

    async def generate(self, request):
        self.seen.append(request.headers)
        step = self.script.pop(0) if self.script else "length"
        if step == "stall":
            try:
                await asyncio.sleep(60)
            finally:
                self.hung_up.set()
        if step == "hang up":
            request.transport.close()
        if step == "NaN in the prompt":
            error = {"message": "Out of range float values are not JSON compliant: nan"}
            return web.json_response({"error": error}, status=400)
        if step == "NaN in the sample":
            reply = generate_reply([0])
            reply["choices"][0]["logprobs"]["content"][0]["logprob"] = -9999.0
            return web.json_response(reply)
        if isinstance(step, int):
            error = {"error": {"message": "the cause"}}
            return web.json_response(error, status=step, headers={"Location": self.url})
        return web.json_response(generate_reply([self.number], step))

    async def called(self):
        async with asyncio.timeout(30):
            while not self.seen:  # noqa: ASYNC110
                await asyncio.sleep(0.01)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(client_module, "FIRST_PAUSE_S", 0.001)

    async def main(test):
        async with AsyncExitStack() as stack:
            backends = [Backend(0), Backend(1)]
            for backend in backends:
                await stack.enter_async_context(backend.server)

            def connect(urls=None, **options):
                urls = urls or [backend.url for backend in backends]
                client = RemoteInferenceClient(urls, **options)
                stack.push_async_callback(client.close)
                return client

            await test(connect, *backends)

    return lambda test: asyncio.run(main(test))


async def who_answers(client, **fields):
    [[number]] = set(tokens_of(await client.sample(payload(**fields))))
    return number


def test_a_session_always_reaches_one_server_and_sessions_spread(run):
    async def test(connect, first, second):
        names = [f"episode-{index}" for index in range(40)]
        clients = connect(), connect([second.url, first.url])
        homes = [
            [await who_answers(c, session_id=name, num_samples=2) for name in names]
            for c in (*clients, clients[0])
        ]
        assert homes[0] == homes[1] == homes[2]
        for backend in (first, second):
            at_home = zip(names, homes[0], strict=True)
            expected = {name for name, home in at_home if home == backend.number}
            assert {headers["X-Session-ID"] for headers in backend.seen} == expected
            assert expected

    run(test)


def test_requests_without_a_session_take_turns_and_carry_the_key(run):
    async def test(connect, first, second):
        client = connect(api_key="secret")
        turns = [await who_answers(client, num_samples=3) for _ in range(4)]
        assert turns == [0, 1, 0, 1]
        assert first.seen[0]["Authorization"] == "Bearer secret"
        assert "X-Session-ID" not in first.seen[0]

    run(test)


def test_only_a_request_without_a_session_leaves_a_failing_server(run):
    async def test(connect, *backends):
        client = connect(max_retries=2)
        home = backends[await who_answers(client, session_id=7)]
        await home.server.close()
        with pytest.raises(SampleError, match="Cannot connect"):
            await client.sample(payload(session_id=7))
        assert not backends[1 - home.number].seen
        assert {await who_answers(client), await who_answers(client)} == {
            1 - home.number
        }

    run(test)


@pytest.mark.parametrize("failure", [429, 502, 503, 504, "hang up"])
def test_passing_failures_are_retried_a_bounded_number_of_times(run, failure):
    async def test(connect, backend, _):
        client = connect(backend.url, max_retries=2)
        backend.script = [failure] * 2
        assert await who_answers(client) == 0
        backend.script, backend.seen = [failure] * 9, []
        with pytest.raises(SampleError, match=f"{backend.server.port}: "):
            await client.sample(payload())
        assert len(backend.seen) == 3

    run(test)


@pytest.mark.parametrize(
    ("failure", "status", "cause"),
    [
        (307, 307, "the cause"),
        (400, 400, "the cause"),
        (500, 500, "the cause"),
        ("abort", 503, "aborted"),
        ("NaN in the prompt", 500, "gave NaN"),
        ("NaN in the sample", 500, "gave NaN"),
    ],
)
def test_other_failures_are_raised_at_once(run, failure, status, cause):
    async def test(connect, backend, _):
        backend.script = [failure]
        with pytest.raises(SampleError, match=cause) as caught:
            await connect(backend.url).sample(payload())
        assert (caught.value.status, len(backend.seen)) == (status, 1)

    run(test)


def test_a_server_that_never_answers_times_out(run):
    async def test(connect, backend, _):
        backend.script = ["stall"]
        with pytest.raises(SampleError, match=r"no reply in 0\.2 s"):
            await connect(backend.url, timeout=0.2).sample(payload())

    run(test)


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_closing_or_cancelling_hangs_up_and_leaves_nothing_open(run, how):
    async def test(_, backend, __):
        backend.script = ["stall"]
        async with RemoteInferenceClient(backend.url) as client:
            call = asyncio.create_task(client.sample(payload()))
            await backend.called()
            await client.close() if how == "close" else call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            await asyncio.wait_for(backend.hung_up.wait(), 30)
        with pytest.raises(RuntimeError, match="closed"):
            await client.sample(payload())

    gc.collect()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(test)
        gc.collect()
    assert not [w for w in caught if issubclass(w.category, ResourceWarning)]


@pytest.mark.parametrize(
    ("urls", "options", "named"),
    [
        ([], {}, "urls"),
        ("127.0.0.1:8000", {}, "urls"),
        ("http://127.0.0.1", {"max_retries": -1}, "max_retries"),
    ],
)
def test_bad_settings_are_named(urls, options, named):
    with pytest.raises(ValueError, match=named):
        RemoteInferenceClient(urls, **options)
