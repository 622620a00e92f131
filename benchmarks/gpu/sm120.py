"""The cases `sm120` and `sm120-speed`. On Hopper they run the kernels' sm_90 form."""

from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks import sm120 as benchmark
from benchmarks.gpu.cases import Order
from benchmarks.gpu.results import Check, Figure, Recorder, Skip
from benchmarks.timing import interleave, ratios
from tools import sm120 as build
from vllm.sm120 import checks, library, ops
from vllm.sm120.selfcheck import against_upstream

_HOPPER = (9, 0)
_DEVICE = torch.device("cuda", 0)


def _load(order: Order) -> Check:
    if order.machine.capability not in benchmark.ARCHITECTURES:
        raise Skip("they need compute capability 12.0, 12.1 or 9.0")
    if order.sm120_library:
        path = Path(order.sm120_library)
    elif (installed := library.installed()) is None:
        raise Skip("the build found no nvcc, so it lacks these kernels")
    elif order.machine.capability == _HOPPER:
        # The build that made the installed library has left CUTLASS in its cache.
        compiler = build.Compiler.find("sm_90a")
        path = compiler.build(build.SOURCES / "library.cu", "-shared")
    else:
        path = installed
    ops.implement(library.Library(path).launch)
    if order.machine.capability == _HOPPER:
        yield "the sm_90 form, whose speed says nothing about an SM120's", True


def check(order: Order, recorder: Recorder) -> None:
    if recorder.run("load", _load(order)):
        recorder.run("against their twins", checks.against_twins(_DEVICE))
        recorder.run("in a graph", benchmark.graph_check(checks.Samples(_DEVICE)))
        recorder.run("against vLLM's kernels", against_upstream(_DEVICE))


def _time(races: Iterable[benchmark.Race]) -> Check:
    for title, work, contenders in races:
        replays = {
            name: benchmark.capture(call, benchmark.CALLS_PER_GRAPH).replay
            for name, call in contenders.items()
            if not name.startswith("torch")
        }
        seconds = interleave(replays, 5, torch.cuda.synchronize)
        ours = seconds.pop("ours")
        rates = [benchmark.CALLS_PER_GRAPH * work / each / 1e12 for each in ours]
        yield Figure.of(title, rates, "TFLOP/s")
        for name, theirs in seconds.items():
            yield Figure.of(f"{title}: ours / {name}", ratios(theirs, ours), "x")


def time(order: Order, recorder: Recorder) -> None:
    if recorder.run("load", _load(order)):
        samples = checks.Samples(_DEVICE)
        recorder.run("dense", _time(benchmark.dense_races(samples, with_vllm=True)))
        recorder.run("MoE", _time(benchmark.moe_races(samples, with_vllm=True)))
