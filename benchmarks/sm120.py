"""Build, check and time the SM120 FP8 kernels: `python benchmarks/sm120.py`.

It needs only torch and nvcc, and exits with 1 if a check fails. On an H100 or H200 it
builds the Hopper twin, which checks everything but the MMA instruction.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

if __name__ == "__main__":
    # Take `vllm.sm120` from this checkout, whichever vLLM is installed, if any.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    import vllm

    vllm.__path__ = [f"{sys.path[0]}/vllm", *vllm.__path__]

from benchmarks.timing import interleave, ratios, report
from tools import sm120
from tools.common import PIN
from vllm.sm120 import checks, ops, twins
from vllm.sm120.checks import Samples
from vllm.sm120.library import Library

ARCHITECTURES = {(12, 0): "sm_120f", (12, 1): "sm_120f", (9, 0): "sm_90a"}
BATCHES = (4, 64, 256, 1024, 8192)
# N and K of an attention projection, an output projection, and DeepSeek's ragged one.
WEIGHTS = ((9216, 4096), (4096, 8192), (576, 7168))
# Qwen3-235B's experts, on one of four ranks.
NUM_EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 4096, 384
CALLS_PER_GRAPH = 10

Cases = Mapping[str, Callable[[], object]]
# A title, its floating-point operations, and its contenders, ours first.
Race = tuple[str, int, Cases]


def dense_races(samples: Samples, with_vllm: bool) -> Iterator[Race]:
    for n, k in WEIGHTS:
        b, one = samples.weights(n, k), samples.scales(1).reshape(())
        for m in BATCHES:
            a = samples.activations(m, k)
            cases = {
                "ours": partial(
                    ops.scaled_mm,
                    *(a.values, b.values, a.scales, b.scales, torch.bfloat16),
                ),
                "torch, bfloat16": partial(
                    torch.mm, a.values.bfloat16(), b.values.bfloat16().T
                ),
                "torch, per-tensor FP8": partial(
                    torch._scaled_mm,
                    *(a.values, b.values.T, one, one),
                    out_dtype=torch.bfloat16,
                ),
            }
            if with_vllm and n % ops.BLOCK == 0:
                from vllm._custom_ops import cutlass_scaled_mm

                cases["vLLM's CUTLASS"] = partial(
                    cutlass_scaled_mm,
                    *(a.values, b.values.T, a.scales, b.scales.T, torch.bfloat16),
                )
            yield f"dense, M={m} N={n} K={k}", 2 * m * n * k, cases


def _mm_per_expert(a: Tensor, b: Tensor, bounds: list[int]) -> None:
    for weights, (start, end) in zip(b, pairwise(bounds), strict=True):
        if end > start:
            torch.mm(a[start:end], weights.T)


def moe_races(samples: Samples, with_vllm: bool) -> Iterator[Race]:
    up = samples.weights(NUM_EXPERTS, 2 * INTERMEDIATE, HIDDEN)
    down = samples.weights(NUM_EXPERTS, HIDDEN, INTERMEDIATE)
    wide = up.values.bfloat16()
    for m in BATCHES:
        weights, ids = samples.choices(m, NUM_EXPERTS, TOP_K)
        _, offsets = twins.route(ids, None, NUM_EXPERTS)
        a = samples.activations(m * TOP_K, HIDDEN)
        out = wide.new_empty(m * TOP_K, 2 * INTERMEDIATE)
        work = 2 * out.numel() * HIDDEN
        cases: Cases = {
            "ours": partial(
                ops.grouped_scaled_mm,
                *(out, a.values, up.values, a.scales, up.scales, offsets),
                m * TOP_K // NUM_EXPERTS,
            ),
            "torch, bfloat16": partial(
                _mm_per_expert, a.values.bfloat16(), wide, offsets.tolist()
            ),
        }
        yield f"grouped, {m} tokens", work, cases
        if with_vllm:
            from vllm.sm120.selfcheck import Layer

            layer = Layer(up, down, TOP_K)
            inputs = (samples.normal(m, HIDDEN).bfloat16(), weights, ids)
            cases = {
                "ours": partial(layer.ours, *inputs),
                "vLLM's Triton": partial(layer.theirs, *inputs),
            }
            yield f"MoE layer, {m} tokens", work * 3 // 2, cases


def capture(call: Callable[[], object], repeats: int) -> torch.cuda.CUDAGraph:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    return graph


def graph_check(samples: Samples) -> checks.Checks:
    a, b = samples.activations(300, 1024), samples.weights(576, 1024)
    multiply = partial(ops.scaled_mm, a.values, b.values, a.scales, b.scales)
    results = []
    graph = capture(lambda: results.append(multiply(torch.bfloat16)), 1)
    a.scales.mul_(3)
    graph.replay()
    yield "a CUDA graph replays it", results[-1].equal(multiply(torch.bfloat16))


def run_race(title: str, work: int, cases: Cases, rounds: int) -> None:
    """In CUDA graphs, so that no contender pays for Python."""
    print(title)
    replays = {}
    for name, call in cases.items():
        try:
            replays[name] = capture(call, CALLS_PER_GRAPH).replay
        except RuntimeError as error:
            if name == "ours":
                raise
            print(f"  {name} does not run here: {str(error).splitlines()[0]}")
    seconds = interleave(replays, rounds, torch.cuda.synchronize)
    ours = seconds.pop("ours")
    each = [value / CALLS_PER_GRAPH for value in ours]
    report(
        f"ours, {work / median(each) / 1e12:.0f} TFLOP/s", [1e6 * s for s in each], "us"
    )
    for name, theirs in seconds.items():
        has_target = name == "vLLM's CUTLASS" and f"M={max(BATCHES)} " in title
        target = "1.4 on an RTX 5090" if has_target else ""
        report(f"speed over {name}", ratios(theirs, ours), "x", target)


def has_upstream() -> bool:
    try:
        release, _, label = metadata.version("vllm").partition("+")
    except metadata.PackageNotFoundError:
        return False
    return release == PIN.version and "cpu" not in label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="0 only checks")
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        sys.exit("No CUDA GPU: this needs an SM120, SM121 or SM90 card.")
    name, capability = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
    if not (arch := ARCHITECTURES.get(capability)):
        sys.exit(f"{name} is not an SM120, SM121 or SM90 card.")
    print(f"{name}: building for {arch}, which takes a minute or two, once", flush=True)
    path = sm120.Compiler.find(arch).build(sm120.SOURCES / "library.cu", "-shared")
    ops.implement(Library(path).launch)

    device = torch.device("cuda", torch.cuda.current_device())
    samples = Samples(device)
    passed = checks.report(checks.against_twins(device))
    passed &= checks.report(graph_check(samples))
    if with_vllm := has_upstream():
        from vllm.sm120.selfcheck import against_upstream

        passed &= checks.report(against_upstream(device))
    else:
        print(f"skip vLLM's kernels: no CUDA build of {PIN.version} is installed")
    if rounds > 0:
        if arch == "sm_90a":
            print("The twin's speed says nothing about an SM120's.")
        for races in (dense_races, moe_races):
            for race in races(samples, with_vllm):
                run_race(*race, rounds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
