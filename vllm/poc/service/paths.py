"""The path that each scheme's work takes now. Only the self-check changes it."""

from dataclasses import replace
from typing import TypeVar

from vllm.config.poc import PocConfig
from vllm.poc.agreement import Finding, Outcome
from vllm.poc.service.errors import ComputeError, NotFiniteError
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.workloads import Scheme, Workload
from vllm.v1.nonce import Path, Way

WorkloadT = TypeVar("WorkloadT", bound=Workload)


def from_path(fastest: Path) -> list[Path]:
    """That path, and the slower ones in their order."""
    return list(Path)[list(Path).index(fastest) :]


class Paths:
    def __init__(self, config: PocConfig, metrics: Metrics) -> None:
        self._config, self._gauge = config, metrics.path
        self.current: dict[Scheme, Path] = {}
        """A scheme is absent if the server cannot run it, or refuses to."""
        self._refusals: dict[Scheme, Finding] = {}
        self.one_pass_error = 0.0
        """The margin that validating in one pass can give an honest trajectory."""

    def take(self, scheme: Scheme, path: Path) -> None:
        self.current[scheme] = path
        self._refusals.pop(scheme, None)
        self._export(scheme)

    def refuse(self, scheme: Scheme, cause: Finding) -> None:
        self.current.pop(scheme, None)
        self._refusals[scheme] = cause
        self._export(scheme)

    def _export(self, scheme: Scheme) -> None:
        for path in Path:
            self._gauge.labels(scheme, path).set(path is self.current.get(scheme))

    def fit(self, workload: WorkloadT) -> WorkloadT:
        """Put a workload on its scheme's path, or raise if that scheme is refused."""
        if cause := self._refusals.get(workload.scheme):
            is_nan = cause.outcome is Outcome.NOT_FINITE
            raise (NotFiniteError if is_nan else ComputeError)(
                f"the {workload.scheme} scheme failed the self-check here: {cause}"
            )
        return replace(workload, way=Way(self.current[workload.scheme]))

    def recheck_within(self, threshold: float) -> float | None:
        """How near `threshold` a one-pass margin needs a second run. None if stepwise.

        It is a fraction of the threshold, because the network sets that by how far
        honest hosts' rounding differs.
        """
        is_earned = self.one_pass_error <= threshold / 3  # Never, if it is NaN.
        if self._config.decode_validation == "stepwise" or not is_earned:
            return None
        return self._config.decode_recheck * threshold
