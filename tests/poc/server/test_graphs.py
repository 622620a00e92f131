"""PoC's steps in CUDA graphs, which tapes stand in for, on upstream's GPU runner."""

from functools import partial
from unittest.mock import patch

import pytest

from tests.support import checks, tiny_models
from tests.support.oracle import Oracle
from tests.support.server import INSPECTED, INTERPRETED, ONE_PROCESS, Server

pytestmark = pytest.mark.slow

CHAIN = {"decode": True, "seq_len": 3, "max_tokens": 2}
METRIC = "vllm:poc_graph_steps_total"


@pytest.fixture(
    scope="module", params=[("minimax_m2", "compiled"), ("llava", "breakable")], ids=str
)
def server(request, tmp_path_factory):
    family, pieces = request.param
    # Attention runs under the interpreter here, so the model is smaller than usual.
    with patch.dict(tiny_models._COMMON, num_hidden_layers=2, num_key_value_heads=1):
        model = tiny_models.save(family, tmp_path_factory.mktemp(family) / "model")
    flags = ["--enable-poc", "--worker-cls=tests.support.taped_worker.TapedWorker"]
    flags += ["--language-model-only", "--poc-step-tokens=24"]
    flags += ["--max-num-batched-tokens=32", "--block-size=32"]
    env = INSPECTED | INTERPRETED | ONE_PROCESS | {"TAPED_PIECES": pieces}
    with Server(model, *flags, env=env) as running:
        yield running


def test_replays_give_the_eager_steps_bits(server):
    captured, oracle = server.rpc("num_captures"), Oracle(server.model)
    before = [server.metric(METRIC, graph=kind) for kind in ("full", "piecewise")]
    server.rpc("compare_replays")
    for work in [
        partial(server.generate, [0, 1], block_hash="first", seq_len=7),
        partial(server.generate, [5, 6, 7], block_hash="b", public_key="k", **CHAIN),
        partial(server.generate, [9], block_hash="third", seq_len=11, k_dim=7),
        partial(server.validate, [{"nonce": 4, "k_points_steps": [3, 9, 1]}], **CHAIN),
        partial(server.generate, [8], block_hash="first", **CHAIN),
    ]:
        work()
        # Chat's graphs share their buffers with ours.
        assert server.greedy(checks.PROMPT, 2) == oracle.greedy(checks.PROMPT, 2)
    steps = server.rpc("stop_comparing")["steps"]
    assert all(same for _, _, same in steps)
    shapes = {(mode, size) for mode, size, _ in steps}
    assert shapes >= {("FULL", 2), ("PIECEWISE", 8), ("PIECEWISE", 16)}
    for kind, then in zip(("full", "piecewise"), before, strict=True):
        num_steps = sum(mode == kind.upper() for mode, _, _ in steps)
        assert server.metric(METRIC, graph=kind) - then == num_steps
    assert server.rpc("num_captures") == captured


def test_replays_are_the_oracles(server):
    oracle = Oracle(server.model)
    checks.assert_matches_oracle(server, oracle, [3], seq_len=6, block_hash="new")
    # Too large for a graph, and then one token, which must not take a decode graph.
    before = server.metric(METRIC, graph="full")
    checks.assert_matches_oracle(server, oracle, [3], seq_len=25)
    assert server.metric(METRIC, graph="full") == before
    mined = server.generate([1], **CHAIN)
    checks.assert_chains_are_the_oracles(oracle, mined, seq_len=3, max_tokens=2)
