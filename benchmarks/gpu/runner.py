"""Run cases as processes, so that one that crashes or hangs costs only itself."""

import resource
import subprocess
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from benchmarks.gpu import results
from benchmarks.gpu.results import Result
from vllm.fork.commands.launch import tied

_POLL_SECONDS = 0.25


class Launch(NamedTuple):
    name: str
    command: Sequence[str]
    """It is run with one more argument: the file for its `Recorder`."""
    max_seconds: float


class Outcome(msgspec.Struct):
    name: str
    error: str
    """What ended the case early, if anything did."""
    seconds: float
    cpu_seconds: float
    checks: list[Result]

    @property
    def failed(self) -> bool:
        return bool(self.error) or any(c.status == "failed" for c in self.checks)


def _reaped_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class _Running:
    def __init__(self, launch: Launch, logs: Path) -> None:
        self._launch = launch
        self._results = logs / f"{launch.name}.json"
        self._results.unlink(missing_ok=True)
        with (logs / f"{launch.name}.log").open("w") as log:
            self._process = subprocess.Popen(
                [*launch.command, self._results],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._tie = ExitStack()
        self._tie.enter_context(tied(self._process))
        self._began = time.monotonic()
        self._root = psutil.Process(self._process.pid)
        self._descendants: set[psutil.Process] = set()

    def poll(self) -> Outcome | None:
        # Servers lead sessions of their own, and after a crash they have no parent.
        # So each is noted while it can still be found.
        with suppress(psutil.NoSuchProcess):
            self._descendants.update(self._root.children(recursive=True))
        before = _reaped_cpu_seconds()
        seconds = time.monotonic() - self._began
        if (status := self._process.poll()) is not None:
            error = f"it exited with status {status}" if status else ""
        elif seconds > self._launch.max_seconds:
            error = f"it was stopped after {self._launch.max_seconds:.0f} s"
        else:
            return None
        self.kill()
        checks = results.read(self._results)
        self._results.unlink(missing_ok=True)
        error = error or ("" if checks else "it ran no check")
        cpu_seconds = _reaped_cpu_seconds() - before
        return Outcome(self._launch.name, error, seconds, cpu_seconds, checks)

    def kill(self) -> None:
        for process in [self._root, *self._descendants]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._tie.close()
        # A process that is stuck in the GPU's driver cannot be waited for.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)


def run(
    launches: Sequence[Launch], num_at_once: int, logs: Path
) -> Generator[Outcome, None, None]:
    """Yield each outcome as its case ends. Closing this kills the cases that run."""
    waiting, running = deque(launches), list[_Running]()
    try:
        while waiting or running:
            while waiting and len(running) < num_at_once:
                running.append(_Running(waiting.popleft(), logs))
            time.sleep(_POLL_SECONDS)
            for case in [*running]:
                if outcome := case.poll():
                    running.remove(case)
                    yield outcome
    finally:
        for case in running:
            case.kill()
