"""A worker extension that lets a benchmark look inside the engine it measures."""

import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.baseline import BaselineWorker

_READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "__bool__",
    "__int__",
    "__float__",
}


class Tally:
    """Counts what would be kernel launches and host synchronisations on a GPU."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.paused = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        from triton.runtime.interpreter import GridExecutor

        tally, launch = self, GridExecutor.__call__

        class Launches(TorchDispatchMode):
            def __torch_dispatch__(
                self, op: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if not (tally.paused or op.is_view or "empty" in op.name()):
                    tally.counts["torch"] += 1
                return op(*args, **kwargs or {})

        class Reads(TorchFunctionMode):
            def __torch_function__(
                self, op: Any, _: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if not tally.paused and getattr(op, "__name__", "") in _READS:
                    tally.counts["reads"] += 1
                return op(*args, **kwargs or {})

        def counted_launch(*args: Any, **kwargs: Any) -> Any:
            self.counts["triton"] += 1
            self.paused = True  # The interpreter's own copies are no part of a step.
            try:
                return launch(*args, **kwargs)
            finally:
                self.paused = False

        GridExecutor.__call__ = counted_launch
        try:
            with Launches(), Reads():
                yield
        finally:
            GridExecutor.__call__ = launch


class Probe:
    model_runner: Any

    def use_worker(self, name: str) -> None:
        workers = vars(self).setdefault("_workers", {"ours": self.model_runner.poc})
        if name not in workers:
            workers[name] = BaselineWorker(self.model_runner)
        self.model_runner.poc = workers[name]

    def matmul_rate(self) -> float:
        """FLOP/s of a large square product, on the worker's own threads."""
        runner = self.model_runner
        size, dtype = (
            (8192, runner.dtype)
            if runner.device.type == "cuda"
            else (2048, torch.float32)
        )
        a = torch.randn(size, size, dtype=dtype, device=runner.device)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            torch.nn.functional.linear(a, a)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        return 2 * size**3 / min(seconds)

    def _surround_steps(self, context: Callable[[], AbstractContextManager]) -> None:
        def surround(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                with context():
                    return method(self.model_runner, *args, **kwargs)

            return call

        for name in ("execute_model", "sample_tokens"):
            setattr(
                self.model_runner,
                name,
                surround(getattr(type(self.model_runner), name)),
            )

    def watch_time(self) -> None:
        self._busy: list[tuple[float, float]] = []

        @contextmanager
        def timed() -> Iterator[None]:
            start = time.perf_counter()
            yield
            self._busy.append((start, time.perf_counter()))

        self._surround_steps(timed)

    def idle_share(self) -> float:
        """The share of time outside the model runner. On a GPU that is not idleness."""
        busy = sum(end - start for start, end in self._busy)
        return 1 - busy / (self._busy[-1][1] - self._busy[0][0])

    def watch_cpu(self) -> None:
        self._cpu_seconds = 0.0

        @contextmanager
        def timed() -> Iterator[None]:
            start = time.thread_time()
            yield
            self._cpu_seconds += time.thread_time() - start

        self._surround_steps(timed)

    def cpu_seconds(self) -> float:
        """Of the worker's own thread, within steps: it spins between them."""
        return self._cpu_seconds

    def start_op_profile(self) -> None:
        self._faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        self._op_profile = torch.profiler.profile()
        self._op_profile.start()

    def op_profile(self) -> dict[str, Any]:
        """Host seconds by operation, and the page faults among them."""
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - self._faults
        self._op_profile.stop()
        events = self._op_profile.key_averages()
        return {
            "faults": faults,
            "ops": {e.key: e.self_cpu_time_total / 1e6 for e in events},
        }

    def watch_launches(self) -> None:
        self._tally = Tally()
        self._surround_steps(self._tally.counting)

    def launches(self) -> dict[str, int]:
        return dict(self._tally.counts)
