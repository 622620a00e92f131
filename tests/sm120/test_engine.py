import json

import pytest

from tests.support import zygote
from tests.support.server import ONE_PROCESS


@pytest.mark.slow
def test_an_engine_runs_every_fp8_layer_of_a_moe_model_through_our_ops(tmp_path):
    zygote.run("-m", "tests.sm120.fp8_engine", tmp_path, env=ONE_PROCESS)
    result = json.loads((tmp_path / "result.json").read_text())
    # In each layer, attention's two projections and the experts' two.
    assert result["num_groups"] == [1, 1, 4, 4] * 2
    # Transformers keeps its activations in float32. Unrelated logprobs would give 1.1.
    assert result["error"] < 0.15
