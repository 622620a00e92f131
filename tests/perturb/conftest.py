from types import SimpleNamespace

import pytest

from tests.perturb.client import put

pytest.register_assert_rewrite("tests.perturb.members")


def _reset_afterwards(server):
    yield server
    server.stop()
    server.ok("/resume")
    put(server, [])


@pytest.fixture
def server(served):
    yield from _reset_afterwards(served)


@pytest.fixture
def each_runner(either_runner):
    yield from _reset_afterwards(either_runner)


@pytest.fixture(scope="module")
def one_rank(tiny_model):
    from tests.perturb import loaded

    # A mixture of experts, so that their group is made too.
    with loaded.one_rank(tiny_model("qwen3_moe")):
        yield


@pytest.fixture
def block_fp8_loads(monkeypatch):
    """No CPU kernel here multiplies such weights, but upstream's loaders can run."""
    from vllm.model_executor.layers.quantization import fp8

    kernel = SimpleNamespace(process_weights_after_loading=lambda layer: None)
    monkeypatch.setattr(fp8, "init_fp8_linear_kernel", lambda **_: kernel)
    monkeypatch.setattr(fp8, "expose_input_quant_key", lambda *_: None)
