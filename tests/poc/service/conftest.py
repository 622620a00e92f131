"""The whole service over real HTTP, on a pretend engine to hold or break."""

import asyncio
import logging
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI, Response
from prometheus_client import CollectorRegistry, generate_latest

from tests.support.client import Client
from tests.support.receiver import wait_until
from tests.support.server import free_port
from vllm.config.poc import PocConfig
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.node import Node
from vllm.poc.service.routes import add_routes
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.outputs import LogprobsLists


class PretendEngine:
    errored = False

    def __init__(self, poc_config):
        self.vllm_config = SimpleNamespace(
            poc_config=poc_config,
            scheduler_config=SimpleNamespace(max_num_seqs=16),
            parallel_config=SimpleNamespace(data_parallel_size=1),
            max_concurrent_batches=2,
        )
        self.model_config = SimpleNamespace(
            max_model_len=2048, get_hidden_size=lambda: 32
        )
        self.output_processor = SimpleNamespace(external_req_ids={})
        self.engine_core = self
        self.requests = {}
        self.held = False
        self.aborting = False
        self.as_chat = False
        self.non_finite = set()  # Of pick seeds.

    async def add_request_async(self, request):
        self.requests[request.request_id] = request.poc

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            self.requests.pop(request_id, None)

    abort = abort_requests_async

    def _output(self, request_id, nonce):
        if self.aborting:
            return EngineCoreOutput(request_id, [], finish_reason=FinishReason.ABORT)
        width = 1 if self.as_chat else nonce.k_dim
        vector = np.random.default_rng(nonce.pick_seed).normal(size=(1, width))
        if nonce.pick_seed in self.non_finite:
            vector[0, -1] = np.inf
        return EngineCoreOutput(request_id, [0], LogprobsLists(None, vector, None))

    async def run(self):
        while not self.errored:
            await asyncio.sleep(0.005)
            while self.requests and not self.held:
                # Last first: replies need not come in order.
                output = self._output(*self.requests.popitem())
                self.output_processor.poc_listener.on_output(output)


@contextmanager
def _serve(**settings):
    engine = PretendEngine(
        PocConfig(**{"step_tokens": 512, "callback_interval": 0.05} | settings)
    )
    registry = CollectorRegistry()

    @asynccontextmanager
    async def lifespan(app):
        engine.output_handler = asyncio.create_task(engine.run())
        app.state.poc = Node(engine, ["model", "alias"], Metrics(registry))
        yield
        await app.state.poc.close()

    app = FastAPI(lifespan=lifespan)
    add_routes(app)
    app.get("/metrics")(lambda: Response(generate_latest(registry)))
    app.post("/v1/completions")(lambda: {})
    port = free_port()
    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_config=None))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    client = Client(f"http://127.0.0.1:{port}", "model")
    client.engine = engine
    try:
        yield client
    finally:
        server.should_exit = True
        thread.join(20)
        assert not thread.is_alive()


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(_serve(**settings))


@pytest.fixture
def node(serve):
    return serve()


@pytest.fixture
def log(caplog):
    """Returns vLLM's log so far, whether or not it reaches the root logger."""
    logger = logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "vllm"):
        yield lambda: "\n".join(r.getMessage() for r in dict.fromkeys(caplog.records))
    logger.removeHandler(caplog.handler)
