import pytest

from tests.perturb.client import put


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
