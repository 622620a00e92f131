"""Run pytest once for each case, so that a crash or a hang costs only that case."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress

import msgspec

from tests.gpu.cases import Case, Order
from tests.gpu.plugin import Progress, Result
from tools.common import ROOT
from vllm.fork.commands.launch import tied

# The offline machine lacks what our conftest imports, and has plugins that we lack.
_PYTEST = (
    *(sys.executable, "-m", "pytest", "--noconftest", "--disable-plugin-autoload"),
    *(
        "-p",
        "tests.gpu.plugin",
        "-p",
        "no:cacheprovider",
    ),
    *("-o", "python_functions=test_ time_"),
    *("--verbose", "--capture=no", "--tb=short", "--assert=plain"),
)
_ENV = {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    # With no address here, vLLM cannot ask whether NVIDIA's server is in reach.
    "FLASHINFER_CUBINS_REPOSITORY": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "NCCL_SOCKET_IFNAME": "lo",
    "no_proxy": "127.0.0.1",
    # So that a log holds a case's last words, also after a segmentation fault.
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
}
_POLL_SECONDS = 0.25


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


class _Running:
    def __init__(self, case: Case, order: Order) -> None:
        self._case, self._results = case, order.results
        self._results.write_bytes(msgspec.json.encode(Progress()))
        command = [*_PYTEST, str(ROOT / case.file), "-m", f"gpu(case='{case.name}')"]
        command.append(f"--gpu-order={msgspec.json.encode(order).decode()}")
        with self._results.with_suffix(".log").open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | _ENV,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._tie = ExitStack()
        self._tie.enter_context(tied(self._process))
        self._began = time.monotonic()

    def poll(self) -> Outcome | None:
        seconds = time.monotonic() - self._began
        if (status := self._process.poll()) is not None:
            error = f"it exited with status {status}" if status else ""
        elif seconds > self._case.max_seconds:
            error = f"it was stopped after {self._case.max_seconds:.0f} s"
        else:
            return None
        self.kill()
        done = msgspec.json.decode(self._results.read_bytes(), type=Progress)
        self._results.unlink()
        return Outcome(self._case.name, error, seconds, done.cpu_seconds, done.checks)

    def kill(self) -> None:
        """Its servers are tied to it, and follow within seconds."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._tie.close()
        # A process that is stuck in the GPU's driver cannot be waited for.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)


def run(
    cases: Sequence[Case], order: Order, num_at_once: int
) -> Generator[Outcome, None, None]:
    """Yield each outcome as its case ends. Closing this kills the cases that run."""
    waiting, running = deque(cases), list[_Running]()
    try:
        while waiting or running:
            while waiting and len(running) < num_at_once:
                case = waiting.popleft()
                own = msgspec.structs.replace(order, name=case.name)
                running.append(_Running(case, own))
            time.sleep(_POLL_SECONDS)
            for each in [*running]:
                if outcome := each.poll():
                    running.remove(each)
                    yield outcome
    finally:
        for each in running:
            each.kill()
