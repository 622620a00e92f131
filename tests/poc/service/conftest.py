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
from vllm.poc.engine.beacon import Beacon
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.node import Node
from vllm.poc.service.routes import add_routes
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.results import NonceResult


class PretendEngine:
    errored = False
    engine_ranks_managed = (0,)

    def __init__(self, poc_config, hidden_size, self_check):
        self.vllm_config = SimpleNamespace(
            poc_config=poc_config,
            scheduler_config=SimpleNamespace(max_num_seqs=16),
            parallel_config=SimpleNamespace(
                data_parallel_size=1,
                pipeline_parallel_size=1,
                enable_fault_tolerance=False,
            ),
            cache_config=SimpleNamespace(
                block_size=16,
                kv_cache_size_tokens=4096,
                kv_sharing_fast_prefill=False,
            ),
            max_concurrent_batches=2,
            device_config=SimpleNamespace(device_type="cpu"),
            features=SimpleNamespace(self_check=self_check),
        )
        self.model_config = self.vllm_config.model_config = SimpleNamespace(
            max_model_len=2048,
            get_hidden_size=lambda: hidden_size,
            is_moe=False,
            architecture="Pretend",
        )
        self.output_processor = SimpleNamespace(external_req_ids={})
        self.engine_core = self
        self.requests = {}
        self.held = False
        self.asleep = False
        self.aborting = False
        self.as_chat = False
        self.non_finite = set()  # Of pick seeds.
        self.max_tokens = []  # Of every request so far.
        self.stepwise_error = 0.0
        self.paths = []  # Of every request so far.
        self.faults = {}  # By path, a function of a nonce and its right values.
        self.responds = threading.Event()  # Cleared, it is in a long step.
        self.responds.set()
        self.num_asking = 0
        self.beacon = Beacon(across_nodes=False)

    async def add_request_async(self, request):
        self.requests[request.request_id] = request
        self.paths.append(request.poc.way.path)
        self.max_tokens.append(request.sampling_params.max_tokens)

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            self.requests.pop(request_id, None)

    abort = abort_requests_async

    def get_engine_ranks(self):
        return [0]

    async def call_utility_all_async(self, method, *args):
        self.num_asking += 1
        await asyncio.to_thread(self.responds.wait)
        if method == "collective_rpc":
            survey = {"stage": 0, "num_gates": 0, "obstacle": "", "graphs": {}}
            survey["beacon"] = self.beacon.address
            return [[{"survey": survey, "wrong_kernels": []}[args[-1][0]]]]
        return {
            "is_sleeping": [False, self.asleep],
            "is_inference_ready": [True, not self.asleep],
        }[method]

    def _output(self, request_id, request):
        if self.aborting or self.asleep:
            return EngineCoreOutput(request_id, [], finish_reason=FinishReason.ABORT)
        nonce, num_tokens = request.poc, request.sampling_params.max_tokens
        rng, tokens = np.random.default_rng(nonce.pick_seed), [0]
        if nonce.chain is None:
            values = rng.normal(size=nonce.k_dim)
        else:  # A hundredth of margin for each point of distance.
            own = rng.integers(16, size=nonce.chain.max_tokens + 1)
            fed = np.array(list(nonce.chain.claimed) or own)
            values = abs(fed - own) / 100 + self.stepwise_error * (num_tokens > 1)
            tokens = fed[-num_tokens:].tolist()
        if fault := self.faults.get(nonce.way.path):
            values = fault(nonce, values)
        if nonce.pick_seed in self.non_finite:
            values[-1], tokens[-1] = np.inf, 16
        result = None if self.as_chat else NonceResult(tokens, values)
        return EngineCoreOutput(
            request_id, tokens[-1:], finish_reason=FinishReason.LENGTH, result=result
        )

    async def run(self):
        while not self.errored:
            await asyncio.sleep(0.005)
            while self.requests and not self.held:
                # Last first: replies need not come in order.
                output = self._output(*self.requests.popitem())
                self.output_processor.poc_listener.on_output(output)


@contextmanager
def _serve(hidden_size=32, self_check="off", prepare=None, **settings):
    engine = PretendEngine(
        PocConfig(**{"step_tokens": 512, "callback_interval": 0.05} | settings),
        hidden_size,
        self_check,
    )
    if prepare:
        prepare(engine)
    registry = CollectorRegistry()

    @asynccontextmanager
    async def lifespan(app):
        engine.output_handler = asyncio.create_task(engine.run())
        app.state.poc = Node(engine, ["model", "alias"], Metrics(registry), "/weights")
        engine.loop = asyncio.get_running_loop()
        await app.state.poc.start()
        yield
        engine.responds.set()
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
        engine.beacon.socket.close()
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
