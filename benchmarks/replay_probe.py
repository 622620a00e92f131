"""A worker extension for `benchmarks.replay`: the sampler's time, and peak memory."""

import re
import time
from pathlib import Path
from typing import Any

from benchmarks.probe import Probe


class ReplayProbe(Probe):
    def watch_sampler(self) -> None:
        self._sampler_seconds = 0.0
        sample = self.model_runner.sampler.sample

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.thread_time()
            result = sample(*args, **kwargs)
            self._sampler_seconds += time.thread_time() - start
            return result

        self.model_runner.sampler.sample = timed

    def sampler_seconds(self) -> float:
        return self._sampler_seconds

    def take_peak_mib(self) -> int:
        """The most resident memory since the last call."""
        [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        Path("/proc/self/clear_refs").write_text("5")  # Linux's code to reset it.
        return int(kib) >> 10
