"""A weight switch against the per-parameter `randn`, add and copy.

python -m benchmarks.perturb [MODEL] [--dtype DTYPE]
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import interleave, ratios, report
from vllm.config.perturb import PerturbConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.perturb.ranks import results
from vllm.v1.executor import Executor

SIGMA = 0.001


@torch.no_grad()
def baseline(model: torch.nn.Module) -> None:
    """At its leanest: it sums in place, and makes no pass to undo the last seed."""
    for param in model.parameters():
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


def run(executor: Any, rounds: int) -> None:
    worker = executor.driver_worker
    model = worker.get_model()
    params = list(model.parameters())

    def switch(num_terms: int) -> None:
        steps = [(seed, SIGMA) for seed in range(num_terms)]
        results(executor.collective_rpc("perturb_rpc", args=("write", steps)))

    cases: dict[str, Callable[[], object]] = {
        "baseline": partial(baseline, model),
        "switch": partial(switch, 1),
        "switch to a list of 4": partial(switch, 4),
        "reset": partial(switch, 0),
    }
    size = sum(param.numel() for param in params)
    print(f"{size:,} weights in {params[0].dtype}, {torch.get_num_threads()} threads")
    seconds = interleave(cases, rounds, worker.synchronize_device)
    for name, values in seconds.items():
        report(name, [1e3 * value for value in values], "ms")
    report("speed-up", ratios(seconds["baseline"], seconds["switch"]), "x", "3")
    largest = max(param.nbytes for param in params)
    for name, target in [("baseline", ""), ("switch", "at most 1")]:
        peak = peak_temporaries(cases[name], params[0].device)
        report(f"{name}'s temporaries", [peak / largest], "largest tensors", target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--base", choices=["auto", "device", "host"], default="auto")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    config = EngineArgs(
        args.model,
        dtype=args.dtype,
        enforce_eager=True,
        perturb_config=PerturbConfig(base=args.base),
    ).create_engine_config()
    executor = Executor.get_class(config)(config)
    try:
        run(executor, args.rounds)
    finally:
        executor.shutdown()


if __name__ == "__main__":
    main()
