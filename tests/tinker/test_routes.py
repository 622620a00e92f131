"""The app around a scripted engine: flags, long polls, refusals and PoC rounds."""

import asyncio
import logging
import threading
from http import HTTPStatus
from types import SimpleNamespace

import orjson
import pytest
import tinker
import uvicorn
from fastapi import FastAPI

from tests.support.client import Client
from tests.support.receiver import wait_until
from tests.support.server import free_port
from tests.tinker import support
from tests.tinker.support import generate_reply, payload, sdk_sample
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.scale_out.factories import register_scale_out_api_routers
from vllm.entrypoints.scale_out.token_in_token_out.protocol import (
    RenderedGenerateResponse,
)
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware
from vllm.exceptions import GracefulHTTPError
from vllm.fork.access import Access, State, Use
from vllm.fork.logprobs.rows import LogprobRows
from vllm.fork.logprobs.tokens import OutputRequest
from vllm.logprobs import FlatLogprobs, Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.poc.service.round_refusal import ROUND_ACTIVE, RoundRefusal
from vllm.tinker import routes, sdk_routes, sessions
from vllm.utils.argparse_utils import FlexibleArgumentParser


class Engine:
    """Stands for the generate handler and its engine. `ending` ends every sample."""

    def __init__(self):
        self.engine_client = self
        self.vllm_config = SimpleNamespace(
            model_config=SimpleNamespace(max_model_len=64),
            scheduler_config=SimpleNamespace(max_num_queued_reqs=4, max_num_seqs=1),
        )
        self.in_round = self.is_full = False
        self.ending = "length"
        self.calls = []
        self.replies = []

    async def _check_model(self, request):
        return None

    def check_admission(self, n):
        Access.of(self).check(Use.INFERENCE)
        if self.in_round or self.is_full:
            raise GracefulHTTPError(
                ROUND_ACTIVE if self.in_round else "full", HTTPStatus(503)
            )

    async def serve_tokens(self, request, raw_request):
        self.calls.append(raw_request.headers)
        while self.ending is None:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if not isinstance(request, OutputRequest):
            return RenderedGenerateResponse([orjson.dumps(generate_reply())])
        rows = LogprobRows(FlatLogprobs(), None)
        for token in 7, 8:
            rows.flat.append({token: Logprob(-token / 8)})
        output = CompletionOutput(0, "", [7, 8], None, rows, finish_reason=self.ending)
        return RequestOutput("", None, request.token_ids, None, [output], True)


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def app(engine):
    app = FastAPI()
    app.state.args = SimpleNamespace(enable_tinker=True, logprobs_mode="raw_logprobs")
    app.state.serving_tokens = engine
    register_scale_out_api_routers(app, ("generate",))
    routes.attach(app)
    app.add_middleware(RoundRefusal, is_closed=lambda: engine.in_round)
    app.add_middleware(AuthenticationMiddleware, tokens=[support.KEY])
    return app


@pytest.fixture
def server(app, engine, monkeypatch):
    monkeypatch.setattr(sdk_routes, "LONG_POLL_S", 0.05)
    monkeypatch.setattr(sessions, "SWEEP_S", 0.05)

    async def recording(scope, receive, send):
        async def record(message):
            if "status" in message:
                engine.replies.append((scope["path"], message["status"]))
            await send(message)

        await app(scope, receive, record)

    port = free_port()
    running = uvicorn.Server(
        uvicorn.Config(recording, host="127.0.0.1", port=port, log_config=None)
    )
    thread = threading.Thread(target=running.run)
    thread.start()
    try:
        wait_until(lambda: running.started)
        yield Client(f"http://127.0.0.1:{port}", "model", support.KEY)
    finally:
        running.should_exit = True
        thread.join()


@pytest.fixture
def client(server):
    with support.service_client(server.url) as service:
        yield service.create_sampling_client(base_model="model").result()


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


def test_of_the_scale_out_routes_only_generate_opens(server):
    body = {"token_ids": [5], "sampling_params": {}}
    assert server.ok("/inference/v1/generate", body) == generate_reply()
    for path in ("/inference/v1/abort_requests", "/v1/completions/render"):
        assert server.post(path, {}).status_code == 403


def test_x_api_key_counts_only_under_the_flag(app, server):
    headers = {"X-API-Key": support.KEY}
    assert server.post("/sample", payload(), headers=headers).status_code == 200
    app.state.args.enable_tinker = False
    assert server.post("/sample", payload(), headers=headers).status_code == 401


def test_the_session_id_and_the_callers_headers_reach_the_engine(server, engine):
    headers = server.headers | {"X-data-parallel-rank": "1"}
    server.post("/sample", payload(session_id=7), headers=headers)
    [seen] = engine.calls
    assert (seen["X-Session-ID"], seen["X-data-parallel-rank"]) == ("7", "1")


def test_more_samples_than_the_queue_can_ever_hold_are_not_left_to_retry(server):
    reply = server.post("/sample", payload(num_samples=5))
    assert reply.status_code == 400
    assert "--max-num-queued-reqs" in reply.text


def test_the_sdk_polls_until_a_slow_sample_ends(engine, client, caplog):
    engine.ending = None
    future = sdk_sample(client)
    wait_until(lambda: engine.replies.count(("/api/v1/retrieve_future", 408)) > 1)
    engine.ending = "stop"
    [sequence] = future.result(60).sequences
    assert (sequence.tokens, sequence.stop_reason) == ([7, 8], "stop")
    assert (len(engine.calls), warnings_in(caplog)) == (1, [])


def test_the_sdk_waits_for_a_full_engine(engine, client):
    engine.is_full = True
    future = sdk_sample(client)
    wait_until(lambda: ("/api/v1/asample", 429) in engine.replies)
    engine.is_full = False
    assert future.result(60).sequences[0].tokens == [7, 8]


def test_the_sdk_sits_out_a_round_that_aborts_its_sample(
    server, engine, client, caplog
):
    engine.ending = None
    future = sdk_sample(client)
    wait_until(lambda: engine.calls)
    engine.in_round, engine.ending = True, "abort"
    wait_until(lambda: ("/api/v1/asample", 429) in engine.replies)
    refused = server.post("/sample", payload())
    assert (refused.status_code, refused.json()["error"]) == (503, ROUND_ACTIVE)
    engine.ending, engine.in_round = "length", False
    assert future.result(60).sequences[0].tokens == [7, 8]
    assert (len(engine.calls), warnings_in(caplog)) == (2, [])


def test_the_sdk_gives_up_on_weights_that_a_failed_undo_left_mixed(
    server, engine, client
):
    Access.of(engine).set(State.MIXED, True)
    with pytest.raises(tinker.RequestFailedError, match="POST /reset"):
        sdk_sample(client).result(60)
    assert engine.replies.count(("/api/v1/asample", 200)) == 1
    assert server.post("/sample", payload()).status_code == 503
    Access.of(engine).set(State.MIXED, False)
    assert sdk_sample(client).result(60).sequences[0].tokens == [7, 8]


@pytest.mark.parametrize(
    ("path", "named"), [("org/model", "org/model"), ("/", "alias")]
)
def test_the_base_model_has_a_name_that_the_client_can_load(
    app, server, client, path, named
):
    models = [SimpleNamespace(name="alias", model_path=path)]
    app.state.openai_serving_models = SimpleNamespace(base_model_paths=models)
    reply = server.get(f"/api/v1/samplers/{client._sampling_session_id}")
    assert reply.json()["base_model"] == named


def test_the_server_expires_idle_sessions_by_itself(server, monkeypatch):
    session = {"session_id": server.ok("/api/v1/create_session")["session_id"]}
    server.ok("/api/v1/session_heartbeat", session)
    monkeypatch.setattr(sessions, "IDLE_S", 0)
    wait_until(
        lambda: server.post("/api/v1/session_heartbeat", session).status_code == 410
    )


def test_a_model_that_does_not_generate_is_refused_at_start(app):
    del app.state.serving_tokens
    with pytest.raises(ValueError, match="--enable-tinker needs"):
        asyncio.run(app.router.lifespan_context(app).__aenter__())


def test_the_flag_keeps_one_api_server_and_refuses_what_it_cannot_serve():
    parser = make_arg_parser(FlexibleArgumentParser())

    def parse(*argv):
        args = parser.parse_args(list(argv))
        validate_parsed_serve_args(args)
        return args

    assert parse("--api-server-count=2").api_server_count == 2
    assert parse("--enable-tinker", "--api-server-count=2").api_server_count == 1
    for flag in ("--grpc", "--logprobs-mode=raw_logits"):
        with pytest.raises(ValueError, match=flag.partition("=")[0]):
            parse("--enable-tinker", flag)
