"""Validation in the prefill scheme: our vectors beside the prover's."""

import asyncio
from dataclasses import replace

import numpy as np

from vllm.poc.artifacts import VECTOR_DTYPE
from vllm.poc.service.confirmation import Compute
from vllm.poc.service.workloads import Workload
from vllm.poc.validation import StatTest, Verdict, distances, judge
from vllm.v1.nonce import Path, Way


class Vectors:
    def __init__(
        self,
        workload: Workload,
        nonces: list[int],
        received: np.ndarray,
        test: StatTest,
        compute: Compute,
    ) -> None:
        self._workload, self._nonces = workload, nonces
        self._received, self._test, self._compute = received, test, compute
        self._ours = np.empty(received.shape, VECTOR_DTYPE)
        self._row_of = {nonce: row for row, nonce in enumerate(nonces)}
        # A malformed vector mismatches whatever we compute.
        is_formed = np.isfinite(received).all(-1)
        self.unconfirmed = set(np.array(nonces)[is_formed].tolist())

    async def run(self) -> Verdict:
        return await self.run_on(self._workload.way.path, self._nonces)

    async def run_on(self, path: Path, nonces: list[int]) -> Verdict:
        rows = await self._compute(replace(self._workload, way=Way(path)), nonces)
        self._ours[[self._row_of[nonce] for nonce in nonces]] = rows
        if path is Path.PLAIN:
            self.unconfirmed.difference_update(nonces)
        given = self._nonces, self._ours, self._received, self._test
        return await asyncio.to_thread(judge, *given)

    def distances(self) -> np.ndarray:
        return distances(self._ours, self._received)
