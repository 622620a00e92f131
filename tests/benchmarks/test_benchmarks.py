"""The benchmarks measure the right thing. No test here looks at a time."""

import re
from unittest.mock import Mock

import pytest
import torch

from benchmarks.baseline import BaselineWorker
from benchmarks.kernels import KernelBenchmark
from tests.support import checks
from tests.support.data import ROOT
from tests.support.oracle import Oracle
from tests.support.server import INSPECTED, ONE_PROCESS, Server


def test_each_kernel_is_timed_against_its_baseline(capsys):
    KernelBenchmark(torch.device("cpu"), shrink=256).run()
    assert capsys.readouterr().out.count("speed-up") == 5


def test_the_baseline_has_all_that_a_step_of_the_gpu_runner_asks_for():
    patch = (ROOT / "patches/poc-gpu-runner.patch").read_text()
    asked = set(re.findall(r"self\.poc\.(\w+)", patch))
    # It takes the worker's place only after the start.
    assert asked - set(dir(BaselineWorker(Mock()))) == {"profile", "capture"}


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
