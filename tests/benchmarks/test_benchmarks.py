"""The benchmarks measure the right thing. No test here looks at a time."""

import pytest
import torch

from benchmarks.kernels import KernelBenchmark
from tests.support import checks
from tests.support.oracle import Oracle
from tests.support.server import INSPECTED, ONE_PROCESS, Server


def test_each_kernel_is_timed_against_its_baseline(capsys):
    KernelBenchmark(torch.device("cpu"), shrink=256).run()
    assert capsys.readouterr().out.count("speed-up") == 5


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
