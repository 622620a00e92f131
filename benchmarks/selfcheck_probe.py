"""The worker extension through which `benchmarks.selfcheck` counts PoC's steps."""

import time
from functools import partial
from typing import Any


class StepProbe:
    model_runner: Any

    def watch_steps(self) -> None:
        poc = self.model_runner.poc
        self._steps: list[list[Any]] = []

        def forward(model_inputs: Any, batch: Any, *args: Any) -> Any:
            self._steps.append([poc._way.path.value, batch.num_tokens, 0.0, 0.0])
            return timed("forward", 2, model_inputs, batch, *args)

        def timed(method: str, column: int, *args: Any) -> Any:
            start = time.process_time()
            output = getattr(type(poc), method)(poc, *args)
            self._steps[-1][column] = time.process_time() - start
            return output

        poc.forward, poc._call = forward, partial(timed, "_call", 3)

    def steps(self) -> dict[str, Any]:
        """Each step's path and tokens, and the CPU time to launch it and its model."""
        return {"steps": self._steps}
