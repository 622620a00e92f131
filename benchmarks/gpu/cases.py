"""The list of cases. `python -m benchmarks.gpu.cases` is the process of one of them."""

import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchmarks.gpu.machine import Machine
from benchmarks.gpu.results import Recorder

# Each part must end within 8 minutes on the offline machine, unpacking included. There
# the cases of correctness all run at once, and the timings one after another.
PART_SECONDS = 450


class Case(NamedTuple):
    name: str
    function: str
    """`module:name` in this package. It is imported only in the case's own process."""
    max_seconds: int = PART_SECONDS
    needs_gpu: bool = True


PARTS = {
    # The slowest come first.
    "correctness": [
        Case("fp8-graphs", "servers:run"),
        Case("mla-graphs", "servers:run"),
        Case("moe-graphs", "servers:run"),
        Case("dense-graphs", "servers:run"),
        # The CPU flavour has no kernel for FP8 in blocks.
        Case("fp8-eager", "servers:run"),
        Case("mla-eager", "servers:run", needs_gpu=False),
        Case("moe-eager", "servers:run", needs_gpu=False),
        Case("dense-eager", "servers:run", needs_gpu=False),
        Case("kernels", "kernels:check", needs_gpu=False),
        Case("sm120", "sm120:check"),
    ],
    "timings": [
        Case("engine-speed", "speed:run", 330),
        Case("kernel-speed", "kernels:time", 60),
        Case("sm120-speed", "sm120:time", 60),
    ],
}


class Order(msgspec.Struct):
    """What a case is told."""

    name: str
    machine: Machine
    logs: str
    server_flags: list[str]
    sm120_library: str | None


def main(order_text: str, results_path: str) -> None:
    order = msgspec.json.decode(order_text, type=Order)
    [case] = [c for part in PARTS.values() for c in part if c.name == order.name]
    module, function = case.function.split(":")
    recorder = Recorder(Path(results_path), has_numbers=not order.machine.is_null)
    getattr(import_module(f"benchmarks.gpu.{module}"), function)(order, recorder)


if __name__ == "__main__":
    main(*sys.argv[1:])
