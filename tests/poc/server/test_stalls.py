"""A pipeline over two nodes, both on loopback, of which the second is lost."""

import ctypes
import os
import signal

import pytest

from tests.support.client import POW
from tests.support.receiver import wait_until
from tests.support.server import INSPECTED, SPAWNED, UNCHECKED, Server
from vllm.fork.commands.launch import free_port

pytestmark = pytest.mark.slow


class Slow:
    def hold_the_gil(self, seconds):
        ctypes.PyDLL(None).sleep(int(seconds))


class Headless(Server):
    def _is_up(self):
        return True


def test_a_lost_node_is_reported_and_a_slow_one_is_not(tiny_model):
    flags = ["--enable-poc", "--pipeline-parallel-size=2", "--nnodes=2"]
    flags += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    flags += [f"--worker-extension-cls={__name__}.Slow"]
    model, env = tiny_model("qwen3"), INSPECTED | SPAWNED | UNCHECKED
    with (
        Headless(model, *flags, "--node-rank=1", "--headless", env=env) as second,
        Server(model, *flags, env=env) as first,
    ):
        first.ok(f"{POW}/init/generate", first.body())
        wait_until(first.num_mined)
        first.rpc("hold_the_gil", "25")
        num_mined = first.num_mined()
        wait_until(lambda: first.num_mined() > num_mined)
        assert first.is_healthy()

        os.killpg(second.process.pid, signal.SIGKILL)
        wait_until(lambda: not first.is_healthy(), timeout=30)
        wait_until(lambda: "PoC round failed" in first.log)
