import json
import os
import subprocess
import sys

import pytest

from tests.support.data import ROOT
from tests.support.server import ONE_PROCESS


@pytest.mark.slow
def test_an_engine_runs_every_fp8_layer_of_a_moe_model_through_our_ops(tmp_path):
    command = [sys.executable, "-m", "tests.sm120.fp8_engine", tmp_path]
    env = os.environ | ONE_PROCESS
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((tmp_path / "result.json").read_text())
    # In each layer, attention's two projections and the experts' two.
    assert result["num_groups"] == [1, 1, 4, 4] * 2
    # Transformers keeps its activations in float32. Unrelated logprobs would give 1.1.
    assert result["error"] < 0.15
