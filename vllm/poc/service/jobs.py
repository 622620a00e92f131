"""One `/generate` request: compute its nonces, then publish or judge them."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from yarl import URL

from vllm.poc import artifacts
from vllm.poc.service.errors import ComputeError
from vllm.poc.service.manager import Challenge, NonceManager
from vllm.poc.service.schemas import GenerateRequest
from vllm.poc.validation import StatTest, judge
from vllm.utils import random_uuid


@dataclass(frozen=True, eq=False)
class Job:
    """Holds none of the request's text but its identifiers, so its size is bounded."""

    challenge: Challenge
    nonces: list[int]
    batch_size: int | None
    received: np.ndarray | None
    """The prover's vectors, in the order of `nonces`, if this is a validation."""
    test: StatTest
    identifiers: dict[str, Any]
    url: URL | None
    request_id: str = field(default_factory=random_uuid)

    @classmethod
    def of(cls, body: GenerateRequest, url: URL | None) -> "Job":
        received = None
        if body.validation is not None:
            by_nonce = {
                a["nonce"]: a.get("vector_b64") for a in body.validation.artifacts
            }
            texts = (by_nonce[nonce] for nonce in body.nonces)
            received = artifacts.decode(
                (text if isinstance(text, str) else "" for text in texts),
                body.params.k_dim,
            )
        return cls(
            challenge=Challenge.of(body),
            nonces=body.nonces,
            batch_size=body.batch_size,
            received=received,
            test=StatTest(**body.stat_test.model_dump()),
            identifiers=body.identifiers(),
            url=url,
        )

    async def run(
        self, manager: NonceManager, may_submit: asyncio.Event | None
    ) -> dict[str, Any]:
        rows = {nonce: row for row, nonce in enumerate(self.nonces)}
        vectors = np.full(
            (len(rows), self.challenge.k_dim), np.nan, artifacts.VECTOR_DTYPE
        )

        def on_vector(nonce: int, vector: np.ndarray) -> None:
            vectors[rows[nonce]] = vector

        await manager.run(
            self.challenge, self.nonces, on_vector, self.batch_size, may_submit
        )
        if not np.isfinite(vectors).any():
            raise ComputeError("the model gave no finite vector for any of the nonces")
        return await asyncio.to_thread(self._result, vectors)

    def _result(self, vectors: np.ndarray) -> dict[str, Any]:
        if self.received is not None:
            return vars(judge(self.nonces, vectors, self.received, self.test))
        published, excluded = [], []
        finite = np.isfinite(vectors).all(-1)
        for nonce, vector, is_finite in zip(self.nonces, vectors, finite, strict=True):
            if is_finite:
                published.append(artifacts.encode(nonce, vector))
            else:
                excluded.append(nonce)
        result = {
            "artifacts": published,
            "encoding": artifacts.encoding(self.challenge.k_dim),
        }
        return result | ({"excluded_nonces": excluded} if excluded else {})
