"""Validation in the decode scheme. It is unrelated to the audit of chat answers.

A prover claims a trajectory, which is a point for each step. A step's margin is how far
the claimed point scores below the best one here. The claimed points fix every input in
advance, so one prefill gives all margins. But the network's validators decode step by
step, and decode kernels round differently, so a nonce whose largest margin is near the
threshold is run again step by step.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vllm.poc.chain import NUM_POINTS
from vllm.poc.service.challenges import Challenge, DecodeChallenge
from vllm.poc.service.errors import NotFiniteError
from vllm.poc.validation import StatTest, tally

IMPOSSIBLE_MARGIN = 2.0

Compute = Callable[[Challenge, list[int]], Awaitable[np.ndarray]]
"""Gives a row per nonce, of NaN where the model's state was not finite."""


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


def _verdict(
    claims: Claims, margins: Mapping[int, np.ndarray], test: StatTest
) -> dict[str, Any]:
    evidence = dict(claims.settled)
    for nonce, row in margins.items():
        if np.isfinite(row).all():
            worst = float(row.max())
            evidence[nonce] = _evidence(
                nonce,
                int((row > 0).sum()),
                len(row),
                worst,
                worst > test.dist_threshold,
            )
    if not evidence:
        raise NotFiniteError("the model gave no finite score for any of the nonces")
    per_nonce = [evidence[nonce] for nonce in claims.nonces if nonce in evidence]
    scorable = np.array([nonce in evidence for nonce in claims.nonces])
    mismatch = np.zeros_like(scorable)
    mismatch[scorable] = [each["mismatch"] for each in per_nonce]
    verdict = tally(claims.nonces, scorable, mismatch, test)
    return vars(verdict) | {"per_nonce": per_nonce}


async def audit(
    challenge: DecodeChallenge,
    claims: Claims,
    test: StatTest,
    compute: Compute,
    recheck_within: float | None,
) -> dict[str, Any]:
    """Validate `claims`, and return the verdict.

    A nonce is run again if its largest margin is within `recheck_within` of the
    threshold. With None, every nonce runs step by step only.
    """
    challenge = replace(challenge, claims=claims.points)
    doubtful = list(claims.points)
    margins: dict[int, np.ndarray] = {}
    if recheck_within is not None:
        rows = await compute(replace(challenge, one_pass=True), doubtful)
        margins.update(zip(doubtful, rows, strict=True))
        clear = abs(rows.max(-1) - test.dist_threshold) > recheck_within
        doubtful = [n for n, sure in zip(doubtful, clear, strict=True) if not sure]
    margins.update(zip(doubtful, await compute(challenge, doubtful), strict=True))
    return await asyncio.to_thread(_verdict, claims, margins, test)
