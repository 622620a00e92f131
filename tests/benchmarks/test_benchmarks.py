"""The benchmarks measure the right thing. No test here looks at a time."""

import os
import subprocess
import sys

import pytest

from tests.support import checks
from tests.support.data import ROOT
from tests.support.oracle import Oracle
from tests.support.server import INSPECTED, INTERPRETED, ONE_PROCESS, Server


def test_the_gpu_check_runs_under_the_interpreter(tmp_path):
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py"]
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | INTERPRETED,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("\nok ") == 43


@pytest.mark.slow
def test_the_baseline_is_the_protocol(tiny_model):
    model = tiny_model("qwen3")
    flags = ["--enable-poc", "--poc-step-tokens=40"]
    probe = "--worker-extension-cls=benchmarks.probe.Probe"
    with Server(model, *flags, probe, env=INSPECTED | ONE_PROCESS) as server:
        server.rpc("use_worker", "baseline")
        for stronger in (False, True):
            checks.assert_matches_oracle(
                server, Oracle(model), [0, 1], poc_stronger_rng=stronger
            )
