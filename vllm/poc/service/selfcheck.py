"""The self-check: find the fastest path that is right on this card, for each scheme.

A path must pass three comparisons. Each kernel must agree with its twin, each kind of
CUDA graph with the code that it was captured from, and whole nonces with the plain
path. The first two are sharp. The third catches whatever else is wrong, if it is larger
than the model's own rounding noise.
"""

import time
from collections.abc import Mapping
from logging import INFO, WARNING
from typing import TYPE_CHECKING

import numpy as np

from vllm.config.poc import PocConfig
from vllm.gonka.models import model_of
from vllm.logger import init_logger
from vllm.poc.agreement import Finding, Outcome
from vllm.poc.service.comparisons import Comparisons
from vllm.poc.service.manager import NonceManager
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.paths import Paths, from_path
from vllm.poc.service.probes import Probes
from vllm.poc.service.workloads import Scheme, Workload
from vllm.v1.nonce import Path

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)

# Every other kernel serves both schemes.
_HEADS = {"project": Scheme.PREFILL, "score": Scheme.DECODE}


class SelfCheck:
    def __init__(
        self,
        config: "VllmConfig",
        manager: NonceManager,
        paths: Paths,
        metrics: Metrics,
    ) -> None:
        self._config = PocConfig.of(config)
        self._network = model_of(config.model_config.architecture)
        self._manager, self._paths, self._metrics = manager, paths, metrics
        self._probes, self._compare = Probes(config), Comparisons(manager)

    def _threshold(self, scheme: Scheme) -> float | None:
        network = self._network
        return None if network is None else network.threshold(scheme is Scheme.DECODE)

    async def settle(self, fastest: Mapping[Scheme, Path]) -> None:
        """Put each scheme on the first right path, from the given one down."""
        start = time.monotonic()
        wrong_kernels = await self._manager.ask_ranks("wrong_kernels")
        reports, is_clean = [], True
        for scheme, path in fastest.items():
            wrong = [
                f"{name} on rank {rank}"
                for rank, names in enumerate(wrong_kernels)
                for name in names
                if _HEADS.get(name, scheme) is scheme
            ]
            reports.append(await self._descend(scheme, path, wrong))
            is_clean &= self._paths.current.get(scheme) is path
        logger.log(
            INFO if is_clean else WARNING,
            "PoC self-check, %.1f s: %s",
            time.monotonic() - start,
            "; ".join(reports),
        )

    async def _descend(self, scheme: Scheme, fastest: Path, wrong: list[str]) -> str:
        """Returns the scheme's part of the log line."""
        reasons = []
        for path in from_path(fastest):
            if wrong and path is not Path.PLAIN:
                cause = f"a kernel differs from its twin: {', '.join(wrong)}"
                finding = Finding(Outcome.DIFFERS, cause)
            else:
                finding = await self._try(scheme, path)
            if finding.outcome is not Outcome.DIFFERS:
                break
            reasons.append(f"{path} {finding}")
        if finding.outcome is Outcome.DIFFERS:  # The plain path, and so from itself.
            finding = Finding(Outcome.NOT_REPEATABLE, finding.figures)
        self._count(scheme, "paths", finding.outcome is Outcome.AGREES and not reasons)
        if finding.outcome is not Outcome.AGREES:
            self._paths.refuse(scheme, finding)
            return f"the {scheme} scheme is refused, as {finding}"
        note = await self._measure_one_pass(path) if scheme is Scheme.DECODE else ""
        self._paths.take(scheme, path)
        why = ", and ".join(reasons) or f"it {finding}"
        return f"the {scheme} scheme runs on {path}, as {why}{note}"

    async def _try(self, scheme: Scheme, path: Path) -> Finding:
        probes = [self._probes.full(scheme, self._config.tokens_on(path))]
        graphs = self._manager.graphs if path is Path.FAST else {}
        for probe in self._probes.in_graphs(scheme, graphs):
            is_exact = await self._compare.graph_is_exact(probe)
            if is_exact is None:
                probes.append(probe)
            elif not is_exact:
                cause = "a CUDA graph does not give the bits of its code"
                return Finding(Outcome.DIFFERS, cause)
        for probe in probes:
            finding = await self._compare.whole(probe, path, self._threshold(scheme))
            if finding.outcome is not Outcome.AGREES:
                break
        return finding

    async def _measure_one_pass(self, path: Path) -> str:
        if self._config.decode_validation == "stepwise":
            return ""
        error = await self._compare.one_pass_error(self._probes.one_pass(), path)
        self._paths.one_pass_error = error
        return f", and is validated in one pass at thresholds from {3 * error:.2g}"

    async def after_round(
        self, workload: Workload, results: Mapping[int, np.ndarray]
    ) -> Path | None:
        """Judge a round's sample. If it is bad, returns the path to `settle` from."""
        scheme, path = workload.scheme, workload.way.path
        finding, gaps = await self._compare.delivered(
            workload, results, self._threshold(scheme)
        )
        for gap in gaps[np.isfinite(gaps)]:
            self._metrics.self_check_gaps[scheme].observe(gap)
        agrees = finding.outcome is Outcome.AGREES
        self._count(scheme, "round", agrees)
        logger.log(
            INFO if agrees else WARNING,
            "PoC self-check of the last round, on %s: %s; median %.2g",
            path,
            finding,
            np.median(gaps),
        )
        if agrees or scheme not in self._paths.current:
            return None
        slower = from_path(path)[1:] if finding.outcome is Outcome.DIFFERS else []
        # A round may begin before the other paths have been tried again.
        current = self._paths.current[scheme]
        self._paths.take(scheme, Path.PLAIN)
        return max([current, *slower[:1]], key=list(Path).index)

    def _count(self, scheme: Scheme, subject: str, passed: bool) -> None:
        outcome = "passed" if passed else "failed"
        self._metrics.self_checks.labels(scheme, subject, outcome).inc()
