"""The SM120 kernels on a card. On Hopper these run the kernels' sm_90 form."""

from pathlib import Path

import pytest
import torch

from benchmarks import sm120 as benchmark
from tools import sm120 as build
from vllm.sm120 import checks, library, ops
from vllm.sm120.selfcheck import against_upstream

pytestmark = pytest.mark.gpu(case="sm120")

HOPPER = (9, 0)


@pytest.fixture(scope="module")
def device(order):
    """With the kernels loaded."""
    if order.machine.capability not in benchmark.ARCHITECTURES:
        pytest.skip("they need compute capability 12.0, 12.1 or 9.0")
    if order.sm120_library:
        path = Path(order.sm120_library)
    elif (path := library.installed()) is None:
        pytest.skip("the build found no nvcc, so it lacks these kernels")
    elif order.machine.capability == HOPPER:
        # The build that made the installed library has left CUTLASS in its cache.
        compiler = build.Compiler.find("sm_90a")
        path = compiler.build(build.SOURCES / "library.cu", "-shared")
    ops.implement(library.Library(path).launch)
    return torch.device("cuda", 0)


def test_load(device, order, found):
    if order.machine.capability == HOPPER:
        found("the sm_90 form, whose speed says nothing about an SM120's")


def test_against_their_twins(device, found):
    found.each(checks.against_twins(device))


def test_in_a_graph(device, found):
    found.each(benchmark.graph_check(checks.Samples(device)))


@pytest.mark.title("against vLLM's kernels")
def test_against_upstream(device, found):
    found.each(against_upstream(device))
