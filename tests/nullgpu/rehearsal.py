"""`make gpu-rehearsal`: the network's launches, in the CUDA flavour, on the null GPU.

Every value that a kernel computes is zero here, so these tests look at what ran and at
the shape of each reply, never at a number in it.
"""

from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import pytest

from tests.nullgpu.models import DEEPSEEK, GLM, MINIMAX, Model
from tests.nullgpu.server import NullServer
from tests.replay import network
from tests.support.receiver import wait_until
from tests.support.server import INSPECTED

PREFILL = {"seq_len": 1024, "k_dim": 12}
DECODE = {"scheme": "decode", "seq_len": 256, "max_tokens": 256}
NONCES = [0, 1, 2, 3, 4]


@dataclass(frozen=True)
class Case:
    model: Model
    flags: str = ""
    num_devices: int = 1
    logs: tuple[str, ...] = ("compiled layers", "in both schemes")

    @property
    def has_graphs(self):
        return "--enforce-eager" not in self.flags

    @property
    def has_pieces(self):
        """Only the compiler can cut MiniMax into piecewise graphs."""
        return self.has_graphs and "--no-poc-compile" not in self.flags


# FlashInfer's attention takes long to compile, and FlashAttention 3 comes built.
_FLASH = "--attention-backend=FLASH_ATTN"
_UNCOMPILED = ("eager layers", "in both schemes")
CASES = {
    # Without an extensible cache, vLLM captures twice: first to measure the memory.
    "minimax-tp1": Case(
        MINIMAX, f"{_FLASH} --moe-backend=triton --no-enable-extensible-kv-cache"
    ),
    "minimax-flashinfer": Case(
        MINIMAX,
        "--attention-backend=FLASHINFER --moe-backend=triton",
        logs=("compiled layers", "FLASHINFER"),
    ),
    "minimax-tp2": Case(MINIMAX, f"{_FLASH} --moe-backend=triton -tp=2", 2),
    # A single nonce leaves one rank idle.
    "minimax-dp2": Case(MINIMAX, f"{_FLASH} --moe-backend=triton -dp=2", 2),
    "minimax-pp2": Case(
        MINIMAX,
        f"{_FLASH} --moe-backend=deep_gemm --enforce-eager -pp=2",
        2,
        _UNCOMPILED,
    ),
    "minimax-uncompiled": Case(
        MINIMAX, f"{_FLASH} --moe-backend=triton --no-poc-compile -pp=2", 2, _UNCOMPILED
    ),
    "deepseek": Case(DEEPSEEK, logs=_UNCOMPILED),
    "glm": Case(
        GLM,
        logs=(
            "decode_backend=stock, sparse_mla_force_mqa=True",
            "in the decode scheme only",
        ),
    ),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def server(case):
    flags = case.flags.split()
    flags.append("--worker-extension-cls=tests.nullgpu.memory.ReplayMemory")
    options = {"env": INSPECTED, "num_devices": case.num_devices}
    with NullServer(case.model, *flags, **options) as running:
        yield running


def num_steps(server, graph):
    return server.metric("vllm:poc_graph_steps_total", graph=graph)


def test_start(server, case):
    assert "PoC runs on GPUModelRunner with Triton kernels" in server.log
    assert "by trimming the last MLP" in server.log
    # A pipeline's rank has a single layer here.
    assert ("fusing reflections" in server.log) == ("-pp" not in case.flags)
    assert "skipping seeded gates" in server.log
    for text in case.logs:
        assert text in server.log
    assert bool(server.card.counts().captures) == case.has_graphs
    assert server.log.count("scheme runs on fast, as it agrees") == 2
    assert "noise kernels agree with their twins" in server.log


def test_prefill_scheme(server, case):
    artifacts = server.generate(NONCES, **PREFILL)
    assert [artifact["nonce"] for artifact in artifacts] == NONCES

    # One nonce fits a graph, and a new block needs no new one.
    graph = "piecewise" if case.has_pieces else "none"
    steps_before, before = num_steps(server, graph), server.card.counts()
    server.generate([0], block_hash="another", **PREFILL)
    done = server.card.counts() - before
    assert num_steps(server, graph) == steps_before + 1
    assert (bool(done.replays), done.captures) == (case.has_pieces, 0)


def test_decode_scheme(server, case):
    graph = "full" if case.has_graphs else "none"
    steps_before, before = num_steps(server, graph), server.card.counts()
    artifacts = server.generate(NONCES, **DECODE)
    done = server.card.counts() - before
    assert [len(each["k_points_steps"]) for each in artifacts] == [257] * len(NONCES)
    assert num_steps(server, graph) - steps_before >= 256
    assert (done.replays >= 256, done.captures) == (case.has_graphs, 0)

    verdict = server.validate(artifacts, **DECODE)
    assert verdict["n_total"] == len(NONCES)


@pytest.mark.parametrize(
    ("scheme", "shape"), [("prefill", PREFILL), ("decode", DECODE)]
)
def test_a_round_and_its_validation_stay_on_the_fast_path(
    server, receiver, scheme, shape
):
    shape = shape | {"max_tokens": 8} if scheme == "decode" else shape
    with server.mining(url=receiver.url, **shape):
        wait_until(server.num_mined, server.start_seconds)
    checks = partial(server.metric, "vllm:poc_self_checks_total", scheme=scheme)
    wait_until(lambda: checks(subject="round"), server.start_seconds)
    wait_until(receiver.artifacts)
    delivered = receiver.artifacts()[:5]
    assert server.validate(delivered, **shape)["n_total"] == len(delivered)
    assert (checks(outcome="failed"), server.path(scheme)) == (0, "fast")


def test_chat_and_replay(server, case):
    body = network.chat(server)
    before = server.card.counts()
    choice = network.answer(server, body)
    assert len(network.positions(choice)) == body["max_tokens"]
    assert bool((server.card.counts() - before).replays) == case.has_graphs
    replayed = network.replay(server, body, choice)
    assert len(network.positions(replayed)) == body["max_tokens"]


def test_a_long_replay_fits_the_memory_that_was_set_aside(server):
    body = network.chat(server, max_tokens=600, logprobs_mode=network.MODES[1])
    body |= {"top_p": 0.9, "top_k": 50, "min_p": 0.1, "repetition_penalty": 1.1}
    body |= {"structured_outputs": {"regex": "[!-~]+"}}
    server.rpc("watch_replays")
    # Only the first data-parallel rank answers an RPC.
    with patch.dict(server.headers, {"X-data-parallel-rank": "0"}):
        network.audit(server, body, [9] * 600)
    # Under pipeline parallelism, only the last rank scores.
    *_, memory = server.ok("/collective_rpc", {"method": "replay_memory"})["results"]
    assert 0 < memory["peak"] <= memory["set_aside"]
