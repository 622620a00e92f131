"""Is a host fit to mine, given how many of a reference's nonces it mismatches?

The share that mismatches only estimates the host's true rate. So a host passes if a
vote of fraud is unlikely even at the upper confidence bound of that rate, and fails if
one is too likely even at the lower bound. In between, only more nonces can decide.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache

from vllm.gonka.models import SAMPLE_SIZE
from vllm.poc.cli import verdicts
from vllm.poc.validation import StatTest, p_value

CONFIDENCE = 0.95
MAX_NONCES = 1_000_000

_fraud_cutoff = cache(verdicts.fraud_cutoff)


@dataclass(frozen=True)
class Fitness:
    n_mismatch: float
    n_total: int
    test: StatTest
    max_chance: float
    """The highest chance of a vote of fraud that a fit host may run."""

    @property
    def share(self) -> float:
        return self.n_mismatch / self.n_total

    def _chance_at(self, rate: float) -> float:
        """That a validator's sample is fraud, if nonces mismatch at this rate."""
        return float(p_value(_fraud_cutoff(SAMPLE_SIZE, self.test), SAMPLE_SIZE, rate))

    def _most(self, hits: float) -> float:
        return float(verdicts.upper_bound(hits, self.n_total, CONFIDENCE))

    @property
    def chance(self) -> float:
        return self._chance_at(self.share)

    @property
    def highest_chance(self) -> float:
        return self._chance_at(self._most(self.n_mismatch))

    @property
    def passed(self) -> bool | None:
        if self.highest_chance <= self.max_chance:
            return True
        lowest = self._chance_at(1 - self._most(self.n_total - self.n_mismatch))
        return False if lowest > self.max_chance else None

    @property
    def num_to_decide(self) -> int | None:
        """The further nonces that give a verdict if the share stays as it is."""

        def decides(num_more: int) -> bool:
            total = self.n_total + num_more
            more = replace(self, n_mismatch=self.share * total, n_total=total)
            return more.passed is not None

        found = bisect_left(range(MAX_NONCES), True, key=decides)
        return found if found < MAX_NONCES else None

    @property
    def most_mismatches(self) -> int:
        """The most that pass among this many nonces, or -1 if even none do not."""

        def falls_short(count: int) -> bool:
            return not replace(self, n_mismatch=count).passed

        return bisect_left(range(self.n_total + 1), True, key=falls_short) - 1

    def __str__(self) -> str:
        text = (
            f"{self.n_mismatch:,} of {self.n_total:,} ({self.share:.1%}) beyond "
            f"{self.test.dist_threshold:g}; a vote of fraud has chance "
            f"{self.chance:.2g}, and at most {self.highest_chance:.2g} with "
            f"{CONFIDENCE:.0%} confidence ({self.max_chance:g} allowed)"
        )
        if self.passed is not None:
            return text
        if (num_more := self.num_to_decide) is None:
            return f"{text}; that is too near the limit for more nonces to decide"
        return f"{text}; about {num_more:,} more nonces would decide"
