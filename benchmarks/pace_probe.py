"""The worker extension through which `benchmarks.pace` looks at each engine step."""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median, median_low
from typing import Any

from tests.nullgpu.card import Counts, Report
from vllm.compilation.counter import compilation_counter


@dataclass
class _Step:
    num_decoding: int
    has_prompts: bool
    began: float
    """The process's CPU time. The scheduler and the worker share that process."""
    detail: dict[str, int]


class PaceProbe:
    model_runner: Any

    def compilations(self) -> dict[str, int]:
        return {
            "traces": compilation_counter.num_graphs_seen,
            "compiled graphs": compilation_counter.num_compiled_artifacts_saved,
            "captures": compilation_counter.num_cudagraph_captured,
        }

    def watch_steps(self) -> None:
        runner, card = self.model_runner, Report()
        self._steps: list[_Step] = []

        def counted(owner: Any, name: str, label: str) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                # Reading the counts takes time, so few steps are counted.
                before = card.counts() if self._steps[-1].detail else None
                result = getattr(type(owner), name)(owner, *args, **kwargs)
                if before is not None:
                    detail = self._steps[-1].detail
                    for kind, n in zip(
                        Counts._fields, card.counts() - before, strict=True
                    ):
                        detail[f"{label} {kind}"] = detail.get(f"{label} {kind}", 0) + n
                return result

            return call

        execute = counted(runner, "execute_model", "all")

        def execute_model(step: Any, *args: Any, **kwargs: Any) -> Any:
            sizes = [*step.num_scheduled_tokens.values()]
            began, decoding = time.process_time(), sizes.count(1)
            detailed = len(self._steps) % 16 == 15
            detail = {"bytes to workers": len(pickle.dumps(step))} if detailed else {}
            self._steps.append(_Step(decoding, decoding < len(sizes), began, detail))
            return execute(step, *args, **kwargs)

        runner.execute_model = execute_model
        runner.sample_tokens = counted(runner, "sample_tokens", "all")
        runner.poc.forward = counted(runner.poc, "forward", "PoC's")
        runner.poc.sample = counted(runner.poc, "sample", "PoC's")

    def step_figures(self, num_sequences: str) -> dict[str, float]:
        """Medians over the steps in which every sequence decoded."""
        whole = [
            (step, after.began - step.began)
            for step, after in pairwise(self._steps)
            if step.num_decoding == int(num_sequences)
        ]
        details = [step.detail for step, _ in whole if step.detail]
        counts = {key: median_low(d[key] for d in details) for key in details[0]}
        pure = sum(s.num_decoding for s in self._steps if not s.has_prompts)
        return {key: n for key, n in counts.items() if n or "syncs" in key} | {
            "host_ms": 1e3 * median(seconds for s, seconds in whole if not s.detail),
            "share of rows in pure steps": pure
            / sum(s.num_decoding for s in self._steps),
        }
