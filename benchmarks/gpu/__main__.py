"""Check the engine on this machine's GPU, time it, and write a report."""

import argparse
import os
import sys
from contextlib import closing
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.gpu import runner
from benchmarks.gpu.report import Report, failures, summary
from tests.gpu.cases import PARTS, Case, Machine, Order
from vllm.fork.commands import signals, values
from vllm.fork.commands.report import CommandError, exit_status, printable

# A case's servers each hold a CUDA context, a tiny model and a few graphs.
_GIB_PER_CASE = 4


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        epilog="Flags after -- go to every vllm serve.",
    )
    add = parser.add_argument
    add("part", nargs="?", choices=PARTS, help="by default all")
    add("--cases", default="*", help="names or patterns, such as kernels,fp8-*")
    add("--out", type=Path, default=Path("gpu-report"), help="the report's folder")
    add("--jobs", type=values.count, help="cases of correctness to run at once")
    add(
        "--patience",
        type=values.number(float, 0.001, 1000, "a number from 0.001 to 1000"),
        default=3,
        help="multiplies each case's time limit",
    )
    add("--cpu", action="store_true", help="run what the CPU flavour can")
    add("--sm120-library", type=os.path.abspath, help="in place of the build's own")
    return parser


def _choose(args: argparse.Namespace) -> dict[str, list[Case]]:
    offered = {
        part: [case for case in cases if not (args.cpu and case.needs_gpu)]
        for part, cases in PARTS.items()
        if args.part in (None, part)
    }
    names = [case.name for cases in offered.values() for case in cases]
    patterns = [pattern.strip() for pattern in args.cases.split(",")]
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            raise CommandError(
                f"no case matches {pattern!r}; choose from {', '.join(names) or 'none'}"
            )
    return {
        part: [c for c in cases if any(fnmatch(c.name, each) for each in patterns)]
        for part, cases in offered.items()
    }


def num_at_once(machine: Machine) -> int:
    """vLLM compiles on one thread, so a case keeps one or two cores busy."""
    by_cores = machine.num_cores * 2 // 3
    by_memory = machine.memory_gib // _GIB_PER_CASE if machine.has_gpu else by_cores
    return max(1, int(min(by_cores, by_memory)))


def _find_machine(on_cpu: bool) -> Machine:
    machine = Machine.find()
    if on_cpu and not machine.versions["vllm"].endswith(".cpu"):
        raise CommandError("--cpu needs the CPU flavour")
    if not (on_cpu or machine.has_gpu):
        raise CommandError(
            f"vllm {machine.versions['vllm']} finds no CUDA GPU. On the CPU flavour, "
            "--cpu runs the checks that need none"
        )
    return machine


def main() -> int:
    words = [*sys.argv[1:], "--"]
    own, server_flags = words[: words.index("--")], words[words.index("--") + 1 : -1]
    args = _parser().parse_args(own)
    chosen, machine = _choose(args), _find_machine(args.cpu)
    logs = args.out.resolve() / "logs"
    names = [case.name for cases in chosen.values() for case in cases]
    report = Report(machine, f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", names)
    try:
        logs.mkdir(parents=True, exist_ok=True)
        report.write(args.out)
    except OSError as error:
        raise CommandError(f"cannot write to {args.out}: {error}") from None

    order = Order("", machine, str(logs), server_flags, args.sm120_library)
    print(f"Card: {machine.card}. The logs are in {logs}", flush=True)
    for part, cases in chosen.items():
        at_once = 1 if part == "timings" else args.jobs or num_at_once(machine)
        timed = [c._replace(max_seconds=args.patience * c.max_seconds) for c in cases]
        with closing(runner.run(timed, order, at_once)) as outcomes:
            for case in outcomes:
                report.add(case)
                report.write(args.out)
                mark = "FAIL" if case.failed else "ok"
                print(f"{mark:<5}{case.name:<14}{case.seconds:5.0f} s  {summary(case)}")
                for line in failures(case):
                    print(f"       {printable(line)}")
                sys.stdout.flush()
    print(f"{report.verdict} The report is {args.out / 'report.md'}")
    return 0 if report.passed else 2


if __name__ == "__main__":
    with signals.interruptible():
        sys.exit(exit_status(main))
