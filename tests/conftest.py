import logging
import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
# The oracle and the servers share the cores; threads that spin would starve each other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# The journal of commits must stay out of the user's home.
_STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE.name
os.environ["PYTHONPATH"] = str(Path(__file__).parent / "support/site")

# They start first, and then the other slow files, so that no core idles at the end.
_LONGEST = ["test_matrix", "test_cuda_models", "test_faults", "test_image"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.gpu.plugin"]


def pytest_collection_modifyitems(items):
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    places = {name: place - len(_LONGEST) for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, item.path not in slow))


@pytest.fixture(autouse=True)
def _open_log():
    """vLLM may have bound its log to an earlier test's capture, which is now closed."""
    for handler in logging.getLogger("vllm").handlers:
        if getattr(getattr(handler, "stream", None), "closed", False):
            handler.stream = sys.__stdout__


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Makes the checkpoint of a tiny random model, once per family."""
    from tests.support import tiny_models

    root = tmp_path_factory.mktemp("models")
    return lambda family: tiny_models.save(family, root / family)


@pytest.fixture
def receiver():
    from tests.support.receiver import Receiver

    with Receiver() as running:
        yield running


def _serve_everything(model, env):
    from tests.support.server import INSPECTED, ONE_PROCESS, SPAWNED, UNCHECKED, Server

    flags = [f"--enable-{name}" for name in ("poc", "perturb", "tinker", "replay")]
    # A check after one test's round would add its steps to those that the next counts.
    env = env | INSPECTED | ONE_PROCESS | SPAWNED | UNCHECKED
    flags += ["--block-size=32", "--poc-step-tokens=32", "--sampling-noise=philox"]
    flags += ["--perturb-members=3"]
    flags += ["--worker-extension-cls=tests.support.workers.Reseeding"]
    with Server(model, *flags, env=env, api_key="tml-key") as server:
        yield server


@pytest.fixture(scope="session")
def served(tiny_model):
    """A tiny Qwen3 with every feature on. Tests leave it as they found it."""
    yield from _serve_everything(tiny_model("qwen3"), {})


@pytest.fixture(scope="session")
def served_on_gpu_runner(tiny_model):
    """The same on the GPU runner, with async scheduling, under Triton's interpreter."""
    from tests.support.server import INTERPRETED

    yield from _serve_everything(tiny_model("qwen3"), INTERPRETED)


@pytest.fixture(params=["served", "served_on_gpu_runner"])
def either_runner(request):
    return request.getfixturevalue(request.param)
