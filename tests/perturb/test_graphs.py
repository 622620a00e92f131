"""Members with experts in CUDA graphs, which tapes stand in for."""

from unittest.mock import patch

import pytest

from tests.perturb.client import PROMPT
from tests.perturb.members import assert_match_merged
from tests.support import tiny_models
from tests.support.server import INSPECTED, INTERPRETED, ONE_PROCESS, Server

pytestmark = pytest.mark.slow

A = {"seed": 7, "sigma": 0.01, "rank": 1}
B = {"seed": 2**64 - 1, "sigma": 0.02, "rank": 1, "negate": True}


def test_graphs_serve_members_that_they_were_not_captured_with(tmp_path):
    # Attention and experts run under the interpreter, so the model is smaller still.
    with patch.dict(tiny_models._COMMON, num_hidden_layers=1, num_key_value_heads=1):
        model = tiny_models.save("minimax_m2", tmp_path / "model")
    flags = ["--enable-perturb", "--perturb-members=2", "--max-num-batched-tokens=16"]
    flags += ["--worker-cls=tests.perturb.taped_worker.MembersWorker"]
    env = INSPECTED | INTERPRETED | ONE_PROCESS | {"TAPED_PIECES": "compiled"}
    with Server(model, *flags, "--block-size=32", env=env) as server:
        captured = server.rpc("num_captures")
        server.rpc("forbid_eager_members")
        assert_match_merged(server, [A, None, B], PROMPT[:5], 3, tmp_path / "mixed")
        # The rows that the others had are now padding.
        assert_match_merged(server, [B], PROMPT[:3], 2, tmp_path / "alone")
        assert server.rpc("num_captures") == captured
