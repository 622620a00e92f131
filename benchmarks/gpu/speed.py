"""The case `engine-speed`: mining on a few layers of MiniMax's real width.

A server with CUDA graphs and an eager one hold the card together, so that the rounds of
all contenders can alternate.
"""

import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks.engine import PROBE
from benchmarks.gpu import launch
from benchmarks.gpu.cases import Order
from benchmarks.gpu.launch import KeptServer
from benchmarks.gpu.results import Check, Figure, Recorder, Skip
from benchmarks.timing import interleave, ratios
from tests.nullgpu.models import MINIMAX
from tests.support.checks import NETWORK_DECODE, NETWORK_PREFILL

_MAX_LAYERS, _NUM_SEQUENCES, _STEP_TOKENS, _ROUNDS = 4, 256, 32_768, 3
# A layer's weights and KV cache, and what else a server holds.
_LAYER_GIB, _OTHER_GIB = 4, 9
_FLAGS = (
    *("--enable-poc", "--load-format=dummy", "--kv-cache-dtype=fp8"),
    *("--max-model-len=2048", f"--max-num-seqs={_NUM_SEQUENCES}"),
    *(f"--max-num-batched-tokens={_STEP_TOKENS}", "--no-enable-prefix-caching"),
)
_GRAPHS = (
    "-cc.prefill_cudagraph_capture_token_sizes=[1024]",
    f"-cc.decode_cudagraph_capture_request_sizes=[1,32,128,{_NUM_SEQUENCES}]",
)
# Dummy weights send all of chat to the same few experts, while the decode scheme visits
# every one. Upstream's random router gives both the same work.
_ENV = {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}
_OURS = "mining"

Contenders = Mapping[str, Callable[[], object]]


class _Race:
    def __init__(self, order: Order) -> None:
        self._order = order
        # The null GPU has no speed to measure, so it gets fewer rounds and steps.
        self._rounds = 1 if order.machine.is_null else _ROUNDS
        self._steps = 4 if order.machine.is_null else NETWORK_DECODE["max_tokens"]

    def start(self, stack: ExitStack) -> Check:
        room = self._order.machine.memory_gib / 2 - _OTHER_GIB
        if (num_layers := min(_MAX_LAYERS, int(room // _LAYER_GIB))) < 1:
            raise Skip(f"two servers need {2 * (_LAYER_GIB + _OTHER_GIB)} GiB")
        yield f"{num_layers} layers, {_NUM_SEQUENCES} nonces a pass", True
        config = MINIMAX.config | {"num_hidden_layers": num_layers}
        model = str(replace(MINIMAX, config=config).save())
        flags = [*_FLAGS, f"--kv-cache-memory-bytes={300 * num_layers}M"]
        self._graphs, self._eager = (
            KeptServer(self._order, label, model, [*flags, *more], _ENV)
            for label, more in [
                ("graphs", _GRAPHS),
                ("eager", ["--enforce-eager", PROBE]),
            ]
        )
        yield from launch.start(stack, self._graphs, self._eager)

    def _plain(self, seq_len: int, max_tokens: int) -> Callable[[], object]:
        rng = random.Random(0)
        prompts = [rng.choices(range(3, 256), k=seq_len) for _ in range(_NUM_SEQUENCES)]
        body = self._graphs.completion(prompts, max_tokens, return_token_ids=False)
        return partial(self._graphs.ok, "/v1/completions", body)

    def _mine(self, server: KeptServer, worker: str = "ours", **shape: object) -> None:
        if server is self._eager:
            server.rpc("use_worker", worker)
        mined = server.generate(range(_NUM_SEQUENCES), batch_size=0, **shape)
        assert len(mined) == _NUM_SEQUENCES, "some nonces gave no finite result"

    def _run(
        self,
        scheme: str,
        contenders: Contenders,
        targets: Mapping[str, str],
    ) -> Check:
        seconds = interleave(contenders, self._rounds)
        for name, values in seconds.items():
            rates = [60 * _NUM_SEQUENCES / value for value in values]
            yield Figure.of(f"{scheme}: {name}", rates, "a minute")
        ours = seconds.pop(_OURS)
        for name, theirs in seconds.items():
            title = f"{scheme}: {_OURS} / {name}"
            yield Figure.of(title, ratios(theirs, ours), "x", targets.get(name, ""))

    def prefill(self) -> Check:
        seq_len = NETWORK_PREFILL["seq_len"]
        mine = partial(self._mine, seq_len=seq_len)
        contenders: Contenders = {
            _OURS: partial(mine, self._graphs),
            "plain prefill": self._plain(seq_len, 1),
            "mining, eager": partial(mine, self._eager),
            "frozen eager baseline": partial(mine, self._eager, "baseline"),
        }
        yield from self._run("prefill scheme", contenders, {"plain prefill": "1.0"})

    def decode(self) -> Check:
        seq_len, steps = NETWORK_DECODE["seq_len"], self._steps
        mine = partial(self._mine, decode=True, seq_len=seq_len, max_tokens=steps)
        contenders: Contenders = {
            _OURS: partial(mine, self._graphs),
            "plain decoding": self._plain(seq_len, steps + 1),
            "mining, eager": partial(mine, self._eager),
        }
        yield from self._run("decode scheme", contenders, {"plain decoding": "0.95"})
        num_full = self._graphs.metric("vllm:poc_graph_steps_total", graph="full")
        assert num_full >= steps, "the decode steps ran without CUDA graphs"

    def health(self) -> Check:
        yield from self._graphs.health()
        yield from self._eager.health()


def run(order: Order, recorder: Recorder) -> None:
    race = _Race(order)
    with ExitStack() as stack:
        if recorder.run("start", race.start(stack)):
            recorder.run("prefill scheme", race.prefill())
            recorder.run("decode scheme", race.decode())
            recorder.run("health", race.health())
