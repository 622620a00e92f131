"""The case `sm120-speed`."""

from collections.abc import Iterable

import pytest
import torch

from benchmarks import sm120 as benchmark
from benchmarks.timing import interleave, ratios
from tests.gpu.plugin import Found
from tests.gpu.test_sm120 import device, test_load  # noqa: F401
from vllm.sm120.checks import Samples

pytestmark = pytest.mark.gpu(case="sm120-speed")


@pytest.fixture(scope="module")
def samples(request: pytest.FixtureRequest) -> Samples:
    return Samples(request.getfixturevalue("device"))


def _time(races: Iterable[benchmark.Race], found: Found) -> None:
    for title, work, contenders in races:
        replays = {
            name: benchmark.capture(call, benchmark.CALLS_PER_GRAPH).replay
            for name, call in contenders.items()
            if not name.startswith("torch")
        }
        seconds = interleave(replays, 5, torch.cuda.synchronize)
        ours = seconds.pop("ours")
        rates = [benchmark.CALLS_PER_GRAPH * work / each / 1e12 for each in ours]
        found.figure(title, rates, "TFLOP/s")
        for name, theirs in seconds.items():
            found.figure(f"{title}: ours / {name}", ratios(theirs, ours), "x")


def time_dense(samples: Samples, found: Found) -> None:
    _time(benchmark.dense_races(samples, with_vllm=True), found)


@pytest.mark.title("MoE")
def time_moe(samples: Samples, found: Found) -> None:
    _time(benchmark.moe_races(samples, with_vllm=True), found)
