import os

import pytest
from hypothesis import settings

os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
# The oracle and the servers share the cores; threads that spin would starve each other.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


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
