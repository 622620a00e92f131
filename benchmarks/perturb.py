"""The times of a weight switch, of a large commit, and of resuming a long run.

python -m benchmarks.perturb [MODEL] [--dtype DTYPE] [--what switch|commit|resume]
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import interleave, ratios, report
from vllm.config.perturb import PerturbConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.linear import LinearBase
from vllm.perturb import recipes
from vllm.perturb.export.checkpoint import Workers
from vllm.perturb.state import Term
from vllm.perturb.switcher import Switcher
from vllm.v1.executor import Executor

SIGMA = 0.001


@torch.no_grad()
def baseline(params: list[torch.Tensor]) -> None:
    """At its leanest: it sums in place, and makes no pass to undo the last seed."""
    for param in params:
        generator = torch.Generator(param.device).manual_seed(1)
        noise = torch.randn(
            param.shape, generator=generator, dtype=torch.float32, device=param.device
        )
        param.copy_(torch.add(param, noise, alpha=SIGMA, out=noise))


def peak_temporaries(action: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `action` holds at once."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        action()
        return torch.accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        action()
    events: Any = run.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def time_switch(executor: Any, switcher: Switcher, args: argparse.Namespace) -> None:
    """Against the per-parameter `randn`, add and copy."""
    worker = executor.driver_worker
    params = list(worker.get_model().parameters())
    # The server would refuse to undo a change of its own weights.
    copies = [param.detach().clone() for param in params]

    def switch(num_terms: int) -> None:
        terms = [Term(seed=seed, sigma=SIGMA) for seed in range(num_terms)]
        switcher.switch(lambda _: terms)

    cases: dict[str, Callable[[], object]] = {
        "baseline": partial(baseline, copies),
        "switch": partial(switch, 1),
        "switch to a list of 4": partial(switch, 4),
        "reset": partial(switch, 0),
    }
    size = sum(param.numel() for param in params)
    print(f"{size:,} weights in {params[0].dtype}, {torch.get_num_threads()} threads")
    seconds = interleave(
        cases, args.rounds, worker.synchronize_device, clock=_clock(args)
    )
    for name, values in seconds.items():
        report(name, [1e3 * value for value in values], "ms")
    report("speed-up", ratios(seconds["baseline"], seconds["switch"]), "x", "3")
    largest = max(param.nbytes for param in params)
    for name, target in [("baseline", ""), ("switch", "at most 1")]:
        peak = peak_temporaries(cases[name], params[0].device)
        report(f"{name}'s temporaries", [peak / largest], "largest tensors", target)


def _clock(args: argparse.Namespace) -> Callable[[], float]:
    return time.process_time if args.cpu_time else time.perf_counter


def generation(rng: random.Random, size: int) -> list[Term]:
    return [
        Term(seed=rng.getrandbits(64), sigma=1e-6 * rng.random(), rank=1)
        for _ in range(size)
    ]


def time_commit(executor: Any, switcher: Switcher, args: argparse.Namespace) -> None:
    """With its journal, against one float32 product for each matrix that it moves."""
    worker, rng, size = executor.driver_worker, random.Random(0), args.terms or 4096
    model = worker.get_model()
    device = next(model.parameters()).device
    layers: list[Any] = [m for m in model.modules() if isinstance(m, LinearBase)]
    matrices = [layer.weight.shape for layer in layers]
    operands = {
        shape: [torch.ones(size, side, device=device) for side in shape]
        for shape in set(matrices)
    }
    outputs = {shape: torch.empty(shape, device=device) for shape in operands}

    def products() -> None:
        for shape in matrices:
            down, across = operands[shape]
            torch.mm(down.t(), across, out=outputs[shape])

    cases: dict[str, Callable[[], object]] = {
        "the products alone": products,
        "commit": lambda: switcher.commit(generation(rng, size)),
    }
    print(f"{size:,} terms of rank 1, {torch.get_num_threads()} threads")
    seconds = interleave(
        cases, args.rounds, worker.synchronize_device, clock=_clock(args)
    )
    for name, values in seconds.items():
        report(name, values, "s")
    quotients = ratios(seconds["commit"], seconds["the products alone"])
    report("ratio", quotients, "x", "at most 1.5")


def time_resume(_: Any, switcher: Switcher, args: argparse.Namespace) -> None:
    """From the checkpoint to the latest base, as a run grows. Use a small model."""
    rng, size, clock = random.Random(0), args.terms or 16_384, _clock(args)
    terms, seconds = generation(rng, size), []
    for count in range(1, args.generations + 1):
        terms[0] = Term(seed=count, sigma=1e-6, rank=1)
        start = clock()
        version = switcher.commit(terms)["weight_version"]
        seconds.append(clock() - start)
        if count in (args.generations // 10, args.generations // 3, args.generations):
            print(f"After {count} generations of {size:,} terms")
            report("each of the last ten commits", seconds[-10:], "s")
            start = clock()
            recipe = switcher.recipe().model_dump_json(exclude_defaults=True).encode()
            report(
                f"writing a recipe of {len(recipe) >> 20} MiB", [clock() - start], "s"
            )
            ways: dict[str, Callable[..., Any]] = {
                "resuming from the journal": partial(switcher.resume, version),
                "from the recipe": lambda r=recipe: switcher.restore(recipes.parse(r)),
            }
            for name, way in ways.items():
                resumes = []
                for _ in range(args.rounds):
                    switcher.resume("default")
                    start = clock()
                    assert way()["weight_version"] == version
                    resumes.append(clock() - start)
                report(name, resumes, "s")


TIMINGS = {"switch": time_switch, "commit": time_commit, "resume": time_resume}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--base", choices=["auto", "device", "host"], default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--what", choices=list(TIMINGS), default="switch")
    parser.add_argument("--terms", type=int, help="In each commit.")
    parser.add_argument("--generations", type=int, default=300)
    parser.add_argument(
        "--include", nargs="*", default=[], help="As --perturb-include."
    )
    parser.add_argument("--snapshot-seconds", type=float, default=60)
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine.")
    args = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    with tempfile.TemporaryDirectory() as journal:
        settings = PerturbConfig(
            base=args.base,
            include=args.include,
            journal=journal,
            snapshot_seconds=args.snapshot_seconds,
        )
        config = EngineArgs(
            args.model, dtype=args.dtype, enforce_eager=True, perturb_config=settings
        ).create_engine_config()
        executor = Executor.get_class(config)(config)
        try:
            TIMINGS[args.what](executor, Switcher(config, Workers(executor)), args)
        finally:
            executor.shutdown()


if __name__ == "__main__":
    main()
