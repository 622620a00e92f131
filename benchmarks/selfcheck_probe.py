"""The worker extension through which `benchmarks.selfcheck` counts PoC's steps."""

import time
from typing import Any


class StepProbe:
    model_runner: Any

    def watch_steps(self) -> None:
        poc = self.model_runner.poc
        self._steps: list[tuple[str, int, float]] = []

        def forward(model_inputs: Any, batch: Any, *args: Any) -> Any:
            start = time.process_time()
            output = type(poc).forward(poc, model_inputs, batch, *args)
            seconds = time.process_time() - start
            self._steps.append((poc._way.path.value, batch.num_tokens, seconds))
            return output

        poc.forward = forward

    def steps(self) -> dict[str, Any]:
        """Each step's path, its tokens, and the host's CPU time to launch it."""
        return {"steps": self._steps}
