"""The verdict on a prover's artifacts: count mismatches, then apply a binomial test.

The prefill scheme's vectors are compared here. `service/trajectories.py` finds the
decode scheme's mismatches, and uses `tally` too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import binom


@dataclass(frozen=True)
class StatTest:
    dist_threshold: float = 0.02
    p_mismatch: float = 0.001
    fraud_threshold: float = 0.01


@dataclass(frozen=True)
class Verdict:
    n_total: int
    n_mismatch: int
    mismatch_nonces: list[int]
    p_value: float
    fraud_detected: bool
    n_excluded: int
    excluded_nonces: list[int]


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """L2 per row; NaN or infinite where either row is not finite."""
    with np.errstate(invalid="ignore"):
        return np.linalg.norm(a.astype(np.float64) - b.astype(np.float64), axis=-1)


def judge(
    nonces: Sequence[int], computed: np.ndarray, received: np.ndarray, test: StatTest
) -> Verdict:
    """Compare row by row. A row that we could not compute counts for neither side."""
    scorable = np.isfinite(computed).all(-1)
    mismatch = scorable & ~(distances(computed, received) <= test.dist_threshold)
    return tally(nonces, scorable, mismatch, test)


def p_value(n_mismatch: Any, n_total: Any, p_mismatch: Any) -> Any:
    """The chance of this many mismatches or more. It takes arrays too."""
    return binom.sf(n_mismatch - 1, n_total, p_mismatch)


def tally(
    nonces: Sequence[int], scorable: np.ndarray, mismatch: np.ndarray, test: StatTest
) -> Verdict:
    """The binomial test, given whether each nonce could be scored and mismatched."""
    n_total, n_mismatch = int(scorable.sum()), int(mismatch.sum())
    tail = float(p_value(n_mismatch, n_total, test.p_mismatch))
    return Verdict(
        n_total=n_total,
        n_mismatch=n_mismatch,
        mismatch_nonces=np.asarray(nonces)[mismatch].tolist(),
        p_value=tail,
        fraud_detected=tail < test.fraud_threshold,
        n_excluded=len(nonces) - n_total,
        excluded_nonces=np.asarray(nonces)[~scorable].tolist(),
    )
