"""The cases that `make test-hosts` adds to CI's."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.hosts import trial
from tests.hosts.trial import DECODE, PREFILL, OnHost
from tests.support.data import ROOT
from tests.support.server import SHARED_CORES

pytestmark = pytest.mark.slow

PIPELINE, TENSOR = "--pipeline-parallel-size=2", "--tensor-parallel-size=2"
RAY = ROOT / "build/ray"


@pytest.mark.parametrize(
    ("flag", "fault", "shape"),
    [(TENSOR, "kill", DECODE), (TENSOR, "cut_off", PREFILL)],
    ids=["tensor-killed", "tensor-cut"],
)
def test_nnodes(alone, flag, fault, shape):
    trial.run(alone, trial.with_nnodes, flag, fault, shape)


@pytest.fixture
def with_ray(tmp_path, monkeypatch):
    # With this variable, vLLM would load no platform plugin.
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    assert RAY.exists(), "`make test-hosts` fetches Ray"
    plugin = tmp_path / "ray_platform-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: ray_platform\nVersion: 1\n")
    entry = "[vllm.platform_plugins]\nray_cpu = tests.hosts.ray_platform:register\n"
    (plugin / "entry_points.txt").write_text(entry)
    paths = RAY, tmp_path, ROOT, os.environ["PYTHONPATH"]
    env = SHARED_CORES | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "RAY_USAGE_STATS_ENABLED": "0",
    }

    @contextmanager
    def start(head, other, model, flag):
        address = f"{head.address}:6379"
        first = ["--head", "--port=6379", "--include-dashboard=false"]
        for host, role in (head, first), (other, [f"--address={address}"]):
            command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start"]
            command += [*role, f"--node-ip-address={host.address}", "--num-cpus=1"]
            command += ["--num-gpus=1", f"--object-store-memory={80 << 20}"]
            its_env = os.environ | env | host.env
            subprocess.run([*host.enter, *command], env=its_env, check=True)
        # Ray's threads do not survive a fork.
        its_env = env | {"RAY_ADDRESS": address, "TESTS_FORK": "0"}
        flags = flag, "--distributed-executor-backend=ray"
        with OnHost(head, model, *flags, env=its_env) as server:
            yield server

    return start


@pytest.mark.parametrize(
    ("flag", "fault", "shape"),
    [(PIPELINE, "kill", PREFILL), (TENSOR, "cut_off", DECODE)],
    ids=["pipeline-killed", "tensor-cut"],
)
def test_ray(alone, with_ray, flag, fault, shape):
    trial.run(alone, with_ray, flag, fault, shape)
