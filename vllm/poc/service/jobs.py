"""One `/generate` request: compute its nonces, then publish or judge them."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from yarl import URL

from vllm.poc import artifacts
from vllm.poc.service.audit import Claims, audit
from vllm.poc.service.challenges import Challenge, DecodeChallenge
from vllm.poc.service.errors import NotFiniteError
from vllm.poc.service.manager import NonceManager
from vllm.poc.service.schemas import GenerateRequest
from vllm.poc.validation import StatTest, distances, judge
from vllm.utils import random_uuid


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

    challenge: Challenge
    nonces: list[int]
    batch_size: int | None
    received: np.ndarray | Claims | None
    """The prover's vectors or points, in the order of `nonces`, in a validation."""
    test: StatTest
    identifiers: dict[str, Any]
    url: URL | None
    request_id: str = field(default_factory=random_uuid)
    distances: list[float] = field(default_factory=list)
    """Each received vector's distance from ours, once a prefill validation has run."""

    @classmethod
    def of(cls, body: GenerateRequest, url: URL | None) -> "Job":
        return cls(
            challenge=Challenge.of(body),
            nonces=body.nonces,
            batch_size=body.batch_size,
            received=_received(body),
            test=StatTest(**body.stat_test.model_dump()),
            identifiers=body.identifiers(),
            url=url,
        )

    async def run(
        self, manager: NonceManager, may_submit: asyncio.Event | None
    ) -> dict[str, Any]:
        async def compute(challenge: Challenge, nonces: list[int]) -> np.ndarray:
            rows = {nonce: row for row, nonce in enumerate(nonces)}
            results = np.full((len(rows), challenge.width), np.nan, np.float32)

            def on_result(nonce: int, result: np.ndarray) -> None:
                results[rows[nonce]] = result

            await manager.run(challenge, nonces, on_result, self.batch_size, may_submit)
            return results

        if isinstance(self.received, Claims):
            assert isinstance(self.challenge, DecodeChallenge)
            within = manager.decoding.recheck_within(self.test.dist_threshold)
            return await audit(
                self.challenge, self.received, self.test, compute, within
            )
        results = await compute(self.challenge, self.nonces)
        if not np.isfinite(results).any():
            raise NotFiniteError(
                "the model gave no finite vector for any of the nonces"
            )
        if self.received is None:
            return await asyncio.to_thread(self._generated, results)
        vectors = results.astype(artifacts.VECTOR_DTYPE)
        self.distances.extend(distances(vectors, self.received).tolist())
        return vars(
            await asyncio.to_thread(
                judge, self.nonces, vectors, self.received, self.test
            )
        )

    def _generated(self, results: np.ndarray) -> dict[str, Any]:
        published, excluded = [], []
        finite = np.isfinite(results).all(-1)
        for nonce, row, is_finite in zip(self.nonces, results, finite, strict=True):
            if is_finite:
                published.append(self.challenge.artifact(nonce, row))
            else:
                excluded.append(nonce)
        result = {
            "artifacts": published,
            "encoding": artifacts.encoding(self.challenge.k_dim),
        }
        return result | ({"excluded_nonces": excluded} if excluded else {})
