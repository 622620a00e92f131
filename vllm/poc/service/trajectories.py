"""Validation in the decode scheme.

A prover claims a trajectory, which is a point for each step. A step's margin is how far
the claimed point scores below the best one here. The claimed points fix every input in
advance, so one prefill gives all margins. But the network's validators decode step by
step, and decode kernels round differently, so a nonce whose largest margin is near the
threshold is run again step by step.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vllm.poc.chain import NUM_POINTS
from vllm.poc.service.confirmation import Compute
from vllm.poc.service.workloads import DecodeWorkload
from vllm.poc.validation import StatTest, Verdict, tally
from vllm.v1.nonce import Path, Way

IMPOSSIBLE_MARGIN = 2.0


def _evidence(
    nonce: int, num_differing: int, num_steps: int, margin: float, mismatch: bool
) -> dict[str, Any]:
    return {
        "nonce": nonce,
        "n_sphere_mismatches": num_differing,
        "n_steps": num_steps,
        "mismatch_margin_max": margin,
        "mismatch": mismatch,
    }


@dataclass(frozen=True)
class Claims:
    nonces: list[int]
    points: dict[int, bytes]
    """The trajectories that have to be run."""
    settled: dict[int, dict[str, Any]]
    """The evidence on the malformed trajectories, which are judged without running."""

    @classmethod
    def of(
        cls, received: Iterable[tuple[int, Any]], num_steps: int, threshold: float
    ) -> "Claims":
        """A malformed trajectory is the prover's mismatch, not the caller's error."""
        claims = cls([], {}, {})
        for nonce, value in received:
            claims.nonces.append(nonce)
            points = value if isinstance(value, list) else []
            num_bad = sum(type(p) is not int or not 0 <= p < NUM_POINTS for p in points)
            if num_bad or len(points) != num_steps:
                mismatch = len(points) != num_steps or threshold < IMPOSSIBLE_MARGIN
                claims.settled[nonce] = _evidence(
                    nonce, num_bad, len(points), IMPOSSIBLE_MARGIN, mismatch
                )
            else:
                claims.points[nonce] = bytes(points)
        return claims


class Margins:
    """The evidence on each claimed trajectory, as far as it has been run."""

    def __init__(
        self,
        workload: DecodeWorkload,
        claims: Claims,
        test: StatTest,
        compute: Compute,
        recheck_within: float | None,
    ) -> None:
        """A nonce is run again if its largest margin in one pass is within
        `recheck_within` of the threshold. With None, all run step by step only.
        """
        self._compute, self._recheck_within = compute, recheck_within
        self._workload = replace(workload, claims=claims.points)
        self._claims, self._test = claims, test
        self._evidence = dict(claims.settled)
        self.unconfirmed = set(claims.points)

    async def run(self) -> Verdict:
        doubtful = list(self._claims.points)
        if (within := self._recheck_within) is not None:
            workload = replace(self._workload, one_pass=True)
            rows = await self._compute(workload, doubtful)
            await asyncio.to_thread(self._note, doubtful, rows)
            clear = abs(rows.max(-1) - self._test.dist_threshold) > within
            doubtful = [n for n, sure in zip(doubtful, clear, strict=True) if not sure]
        return await self.run_on(self._workload.way.path, doubtful)

    async def run_on(self, path: Path, nonces: list[int]) -> Verdict:
        rows = await self._compute(replace(self._workload, way=Way(path)), nonces)
        if path is Path.PLAIN:
            self.unconfirmed.difference_update(nonces)
        await asyncio.to_thread(self._note, nonces, rows)
        return await asyncio.to_thread(self._verdict)

    def _note(self, nonces: list[int], margins: np.ndarray) -> None:
        for nonce, row in zip(nonces, margins, strict=True):
            self._evidence.pop(nonce, None)
            if np.isfinite(row).all():
                worst = float(row.max())
                is_beyond = worst > self._test.dist_threshold
                self._evidence[nonce] = _evidence(
                    nonce, int((row > 0).sum()), len(row), worst, is_beyond
                )

    def per_nonce(self) -> list[dict[str, Any]]:
        return [self._evidence[n] for n in self._claims.nonces if n in self._evidence]

    def _verdict(self) -> Verdict:
        nonces = self._claims.nonces
        scorable = np.array([nonce in self._evidence for nonce in nonces])
        mismatch = np.zeros_like(scorable)
        mismatch[scorable] = [each["mismatch"] for each in self.per_nonce()]
        return tally(nonces, scorable, mismatch, self._test)
