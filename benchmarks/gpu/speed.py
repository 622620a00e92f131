"""The case `engine-speed`: mining on a few layers of MiniMax's real width.

A server with CUDA graphs and an eager one hold the card together, so that the rounds of
all contenders can alternate.
"""

import asyncio
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pytest
from yarl import URL

from benchmarks.timing import interleave, ratios
from tests.gpu import lifelike
from tests.gpu.cases import Order
from tests.gpu.launch import KeptServer, side_by_side
from tests.gpu.plugin import Found
from tests.support.checks import NETWORK_PREFILL
from tests.support.oracle import distances
from vllm.gonka import models
from vllm.poc.cli import windows
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.recording import Challenge

pytestmark = pytest.mark.gpu(case="engine-speed")

_MAX_LAYERS, _NUM_SEQUENCES, _STEP_TOKENS, _ROUNDS = 7, 256, 32_768, 3
# A layer's weights and KV cache, and what else a server holds.
_LAYER_GIB, _OTHER_GIB = 4, 9
_FLAGS = (
    "--poc-batch-size=0",
    *("--enable-poc", *lifelike.FLAGS, "--kv-cache-dtype=fp8"),
    *("--max-model-len=2048", f"--max-num-seqs={_NUM_SEQUENCES}"),
    *(f"--max-num-batched-tokens={_STEP_TOKENS}", "--no-enable-prefix-caching"),
)
_GRAPHS = (
    "-cc.prefill_cudagraph_capture_token_sizes=[1024]",
    f"-cc.decode_cudagraph_capture_request_sizes=[1,32,128,{_NUM_SEQUENCES}]",
)
# The network's window, shrunk as MiniMax's 62 layers are.
_WINDOW_SECONDS = round(models.WINDOW_SECONDS * _MAX_LAYERS / 62)
_ENV = {"POC_WINDOW": str(_WINDOW_SECONDS)}
_RULES = models.MODELS["minimax"]
_OURS = "mining"
_TARGETS = {"plain prefill": "1.0", "plain decoding": "0.95"}

Contenders = Mapping[str, Callable[[], object]]


class Race(NamedTuple):
    graphs: KeptServer
    eager: KeptServer
    num_layers: int
    num_rounds: int

    def plain(self, seq_len: int, max_tokens: int) -> Callable[[], object]:
        rng = random.Random(0)
        tokens = range(3, lifelike.VOCAB_SIZE)
        prompts = [rng.choices(tokens, k=seq_len) for _ in range(_NUM_SEQUENCES)]
        body = self.graphs.completion(prompts, max_tokens, return_token_ids=False)
        return partial(self.graphs.ok, "/v1/completions", body)

    def mine(self, server: KeptServer, worker: str = "ours", /, **shape: object) -> Any:
        if server is self.eager:
            server.rpc("use_worker", worker)
        mined = server.generate(range(_NUM_SEQUENCES), batch_size=0, **shape)
        assert len(mined) == _NUM_SEQUENCES, "some nonces gave no finite result"
        return mined

    def run(self, scheme: str, contenders: Contenders, found: Found) -> float:
        """Returns the nonces that a job mines in a second."""
        seconds = interleave(contenders, self.num_rounds)
        for name, values in seconds.items():
            rates = [60 * _NUM_SEQUENCES / value for value in values]
            found.figure(f"{scheme}: {name}", rates, "a minute")
        ours = seconds.pop(_OURS)
        for name, theirs in seconds.items():
            title = f"{scheme}: {_OURS} / {name}"
            found.figure(title, ratios(theirs, ours), "x", _TARGETS.get(name, ""))
        return _NUM_SEQUENCES / median(ours)

    def earn(self, scheme: str, rate: float, found: Found, **shape: Any) -> None:
        """One real round. What arrives after its window has closed is not paid."""
        client = PocClient(URL(self.graphs.url), None)
        challenge = Challenge(self.graphs.model, "block", "key", **shape)
        window = asyncio.run(windows.measure(client, challenge, _WINDOW_SECONDS))
        num_paid = len(window.paid)
        assert num_paid, "no artifact arrived inside the window"
        found.figure(f"{scheme}: paid nonces", [num_paid], f"in {_WINDOW_SECONDS} s")
        share = num_paid / (rate * _WINDOW_SECONDS)
        found.figure(f"{scheme}: paid nonces / {_OURS}", [share], "x")
        found.figure(f"{scheme}: early share", [window.early_share], "", "0.2")


@pytest.fixture(scope="module")
def race(order: Order) -> Iterator[Race]:
    room = order.machine.memory_gib / 2 - _OTHER_GIB
    if (num_layers := min(_MAX_LAYERS, int(room // _LAYER_GIB))) < 1:
        pytest.skip(f"two servers need {2 * (_LAYER_GIB + _OTHER_GIB)} GiB")
    model = lifelike.save(2 if order.machine.is_null else num_layers)
    flags = [*_FLAGS, f"--kv-cache-memory-bytes={300 * num_layers}M"]
    graphs, eager = (
        KeptServer(order, f"engine-speed.{label}", model, [*flags, *more], _ENV)
        for label, more in [("graphs", _GRAPHS), ("eager", ["--enforce-eager"])]
    )
    with side_by_side(graphs, eager):
        # The null GPU has no speed to measure, so it gets fewer rounds.
        yield Race(graphs, eager, num_layers, 1 if order.machine.is_null else _ROUNDS)


def test_start(race: Race, found: Found) -> None:
    found(f"{race.num_layers} layers, {_NUM_SEQUENCES} nonces a pass")
    race.graphs.name_kernels(found)


def _agreement(title: str, gaps: Any, threshold: float, found: Found) -> None:
    """A race counts only if the network would accept what the winner computed."""
    share = np.mean(~(np.array(gaps) <= threshold))
    found.figure(title, [float(gap) for gap in gaps], "")
    found(f"{title}: {share:.1%} are beyond {threshold}", share < models.P_MISMATCH)


def test_agreement(race: Race, order: Order, found: Found) -> None:
    ours = race.mine(race.graphs, **NETWORK_PREFILL)
    theirs = race.mine(race.eager, "baseline", **NETWORK_PREFILL)
    gaps = distances(ours, theirs)
    _agreement("distance from the baseline", gaps, _RULES.prefill_threshold, found)

    shape = lifelike.decode_shape(order.machine)
    race.eager.rpc("use_worker", "ours")
    ours = race.mine(race.graphs, decode=True, **shape)
    test = {"dist_threshold": _RULES.decode_threshold}
    verdict = race.eager.validate(ours, decode=True, stat_test=test, **shape)
    gaps = [each["mismatch_margin_max"] for each in verdict["per_nonce"]]
    _agreement("margin on the eager server", gaps, _RULES.decode_threshold, found)


def time_prefill_scheme(race: Race, found: Found) -> None:
    seq_len = NETWORK_PREFILL["seq_len"]
    mine = partial(race.mine, seq_len=seq_len)
    contenders: Contenders = {
        _OURS: partial(mine, race.graphs),
        "plain prefill": race.plain(seq_len, 1),
        "mining, eager": partial(mine, race.eager),
        "frozen eager baseline": partial(mine, race.eager, "baseline"),
    }
    rate = race.run("prefill scheme", contenders, found)
    race.earn("prefill scheme", rate, found, seq_len=seq_len)


def time_decode_scheme(race: Race, order: Order, found: Found) -> None:
    shape = lifelike.decode_shape(order.machine)
    seq_len, steps = shape["seq_len"], shape["max_tokens"]
    mine = partial(race.mine, decode=True, **shape)
    contenders: Contenders = {
        _OURS: partial(mine, race.graphs),
        "plain decoding": race.plain(seq_len, steps + 1),
        "mining, eager": partial(mine, race.eager),
    }
    rate = race.run("decode scheme", contenders, found)
    race.earn("decode scheme", rate, found, **shape)
    num_full = race.graphs.metric("vllm:poc_graph_steps_total", graph="full")
    assert num_full >= steps, "the decode steps ran without CUDA graphs"


def test_health(race: Race) -> None:
    for server in race.graphs, race.eager:
        server.assert_alive()
        assert {server.path("prefill"), server.path("decode")} == {"fast"}
