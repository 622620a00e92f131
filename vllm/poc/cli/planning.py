"""Choose a binomial test that tells honest samples from cheating ones.

The share of a sample's nonces beyond a threshold only estimates the true mismatch rate.
So the plan assumes the upper confidence bound of the honest sample that mismatches
most, and the lower bound of the cheating sample that mismatches least.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import binom

from vllm.poc.cli.verdicts import fraud_cutoff, upper_bound
from vllm.poc.validation import StatTest, p_value

CONFIDENCE = 0.99
MAX_SAMPLE_SIZE = 1000
# Every number with two significant digits from 0.001, which is about float16's
# resolution, to 1.9.
THRESHOLDS = np.array(
    [float(f"{digits}e{power}") for power in range(-4, 0) for digits in range(10, 100)]
)
THRESHOLDS = THRESHOLDS[THRESHOLDS < 2]


@dataclass(frozen=True)
class Plan:
    test: StatTest
    sample_size: int
    honest_rate: float
    """An honest nonce mismatches at most this often."""
    cheating_rate: float
    """A cheating host's nonce mismatches at least this often."""

    @property
    def cutoff(self) -> int:
        return fraud_cutoff(self.sample_size, self.test)

    @property
    def false_accusation_rate(self) -> float:
        return float(p_value(self.cutoff, self.sample_size, self.honest_rate))

    @property
    def missed_fraud_rate(self) -> float:
        return float(binom.cdf(self.cutoff - 1, self.sample_size, self.cheating_rate))

    def on(self, sample_size: int) -> "Plan":
        return replace(self, sample_size=sample_size)


def _upper_bound(hits: np.ndarray, trials: int) -> np.ndarray:
    return upper_bound(hits, trials, CONFIDENCE)


def _num_within(sample: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(sample), THRESHOLDS, side="right")


def _rounded_up(rates: np.ndarray) -> np.ndarray:
    """Round up to two significant digits, so that a rate is easy to type."""
    scale = 10.0 ** (1 - np.floor(np.log10(rates)))
    return np.minimum(np.ceil(rates * scale) / scale, 1)


def plan(
    honest: Sequence[np.ndarray],
    cheating: Sequence[np.ndarray],
    fraud_threshold: float,
    max_missed_fraud: float,
    p_mismatch: float | None = None,
) -> Plan | None:
    """The plan with the smallest sample, or None if no test tells the two apart."""
    high = np.max([_upper_bound(len(s) - _num_within(s), len(s)) for s in honest], 0)
    low = np.min([1 - _upper_bound(_num_within(s), len(s)) for s in cheating], 0)
    allowed = (
        _rounded_up(high) if p_mismatch is None else np.full_like(high, p_mismatch)
    )
    # `fraud_threshold` bounds false accusations only if honest hosts mismatch no more
    # often than `p_mismatch`.
    usable = (high <= allowed) & (allowed < low)
    thresholds, high, low, allowed = (
        values[usable] for values in (THRESHOLDS, high, low, allowed)
    )
    for size in range(1, MAX_SAMPLE_SIZE + 1) if usable.any() else ():
        # This is `fraud_cutoff` for every threshold at once. A p-value equal to
        # `fraud_threshold` is not fraud.
        cutoffs = binom.isf(fraud_threshold, size, allowed) + 1
        cutoffs += p_value(cutoffs, size, allowed) >= fraud_threshold
        missed = binom.cdf(cutoffs - 1, size, low)
        if (missed <= max_missed_fraud).any():
            wrong = missed + p_value(cutoffs, size, high)
            wrong[missed > max_missed_fraud] = np.inf
            # All thresholds in a gap between the samples do equally well. The one in
            # the middle leaves the most room on both sides.
            [best] = np.nonzero(wrong == wrong.min())
            middle = (thresholds[best[0]] + thresholds[best[-1]]) / 2
            i = best[np.abs(thresholds[best] - middle).argmin()]
            test = StatTest(float(thresholds[i]), float(allowed[i]), fraud_threshold)
            return Plan(test, size, float(high[i]), float(low[i]))
    return None
