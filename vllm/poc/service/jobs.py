"""One `/generate` request: compute its nonces, then publish or judge them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from yarl import URL

from vllm.poc import artifacts
from vllm.poc.service.confirmation import confirm
from vllm.poc.service.errors import NotFiniteError
from vllm.poc.service.manager import NonceManager
from vllm.poc.service.paths import Paths
from vllm.poc.service.schemas import GenerateRequest
from vllm.poc.service.trajectories import Claims, Margins
from vllm.poc.service.vectors import Vectors
from vllm.poc.service.workloads import DecodeWorkload, Scheme, Workload
from vllm.poc.validation import StatTest
from vllm.utils import random_uuid


def _nothing_finite() -> NotFiniteError:
    return NotFiniteError("the model gave no finite result for any of the nonces")


def _received(body: GenerateRequest) -> np.ndarray | Claims | None:
    if body.validation is None:
        return None
    by_nonce = {artifact["nonce"]: artifact for artifact in body.validation.artifacts}
    if body.params.decodes:
        points = ((n, by_nonce[n]["k_points_steps"]) for n in body.nonces)
        num_steps = body.params.max_tokens + 1
        return Claims.of(points, num_steps, body.stat_test.dist_threshold)
    texts = (by_nonce[nonce].get("vector_b64") for nonce in body.nonces)
    return artifacts.decode(
        (text if isinstance(text, str) else "" for text in texts), body.params.k_dim
    )


@dataclass(frozen=True, eq=False)
class Job:
    """A job keeps none of the request's text but its identifiers, to bound its size."""

    workload: Workload
    nonces: list[int]
    batch_size: int | None
    received: np.ndarray | Claims | None
    """The prover's vectors or points, in the order of `nonces`, in a validation."""
    test: StatTest
    identifiers: dict[str, Any]
    url: URL | None
    is_urgent: bool
    """A caller waits for it, or it is a validation, which has a deadline too."""
    request_id: str = field(default_factory=random_uuid)
    distances: list[float] = field(default_factory=list)
    """Each received vector's distance from ours, once a prefill validation has run."""

    @classmethod
    def of(cls, body: GenerateRequest, url: URL | None) -> "Job":
        return cls(
            workload=Workload.of(body),
            nonces=body.nonces,
            batch_size=body.batch_size,
            received=_received(body),
            test=StatTest(**body.stat_test.model_dump()),
            identifiers=body.identifiers(),
            url=url,
            is_urgent=body.wait or body.validation is not None,
        )

    async def run(
        self,
        manager: NonceManager,
        paths: Paths,
        may_submit: asyncio.Event | None,
        on_doubt: Callable[[Scheme], None],
    ) -> dict[str, Any]:
        """`on_doubt` is told if the plain path overturns what the current one found."""
        compute = partial(
            manager.compute,
            batch_size=self.batch_size,
            may_submit=may_submit,
            is_urgent=self.is_urgent,
        )
        workload = paths.fit(self.workload)
        if self.received is None:
            results = await compute(workload, self.nonces)
            if not np.isfinite(results).any():
                raise _nothing_finite()
            return await asyncio.to_thread(self._generated, results)

        evidence: Vectors | Margins
        if isinstance(self.received, Claims):
            assert isinstance(workload, DecodeWorkload)
            within = paths.recheck_within(self.test.dist_threshold)
            evidence = Margins(workload, self.received, self.test, compute, within)
        else:
            evidence = Vectors(workload, self.nonces, self.received, self.test, compute)
        first = await evidence.run()
        verdict = await confirm(first, evidence, self.test)
        is_acquitted = first.fraud_detected and not verdict.fraud_detected
        if is_acquitted or verdict.n_excluded < first.n_excluded:
            on_doubt(workload.scheme)
        if not verdict.n_total:
            raise _nothing_finite()
        if isinstance(evidence, Margins):
            return vars(verdict) | {"per_nonce": evidence.per_nonce()}
        self.distances.extend(evidence.distances().tolist())
        return vars(verdict)

    def _generated(self, results: np.ndarray) -> dict[str, Any]:
        published, excluded = [], []
        finite = np.isfinite(results).all(-1)
        for nonce, row, is_finite in zip(self.nonces, results, finite, strict=True):
            if is_finite:
                published.append(self.workload.artifact(nonce, row))
            else:
                excluded.append(nonce)
        result = {
            "artifacts": published,
            "encoding": artifacts.encoding(self.workload.k_dim),
        }
        return result | ({"excluded_nonces": excluded} if excluded else {})
