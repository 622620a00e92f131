"""No vote of fraud rests on a fast path alone, since it would harm another host.

The plain path computes the mismatches again until the verdict is certain. It also takes
the nonces that a fast path could not compute, as those would make the vote an
abstention. A validation with neither costs nothing more.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import numpy as np

from vllm.poc.service.workloads import Workload
from vllm.poc.validation import StatTest, Verdict, p_value
from vllm.v1.nonce import Path

Compute = Callable[[Workload, list[int]], Awaitable[np.ndarray]]
"""Gives a row per nonce, of NaN where the model's state was not finite."""


class Evidence(Protocol):
    """What one validation has computed so far."""

    unconfirmed: set[int]
    """The nonces that the network's own way, plain and step by step, has not judged."""

    async def run_on(self, path: Path, nonces: list[int]) -> Verdict:
        """Compute these nonces anew, and return the verdict on all of them."""


def _num_for_fraud(verdict: Verdict, test: StatTest) -> int:
    counts = np.arange(verdict.n_mismatch + 1)
    tails = p_value(counts, verdict.n_total, test.p_mismatch)
    return int((tails < test.fraud_threshold).argmax())


async def confirm(verdict: Verdict, evidence: Evidence, test: StatTest) -> Verdict:
    redo = partial(evidence.run_on, Path.PLAIN)

    def doubtful(nonces: list[int]) -> list[int]:
        return [nonce for nonce in nonces if nonce in evidence.unconfirmed]

    def num_lacking() -> int:
        num_sure = verdict.n_mismatch - len(doubtful(verdict.mismatch_nonces))
        return _num_for_fraud(verdict, test) - num_sure

    if lost := doubtful(verdict.excluded_nonces):
        verdict = await redo(lost)
    if not verdict.fraud_detected or (count := num_lacking()) <= 0:
        return verdict
    # A few more than it takes, as a turn of the decode scheme is long at any size.
    verdict = await redo(doubtful(verdict.mismatch_nonces)[: count + count // 4])
    rest = doubtful(verdict.mismatch_nonces)
    if rest and (not verdict.fraud_detected or num_lacking() > 0):
        verdict = await redo(rest)
    return verdict
