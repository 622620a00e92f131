"""Find where two greedy answers first differ (the split), and why."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

EXCERPT = 8

Outcome = Literal["exact", "truncation", "near-tie", "disagreement"]


@dataclass(frozen=True)
class Answer:
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: list[dict[int, float]]
    """At each position, the logprobs of the chosen token and of the likeliest ones."""


@dataclass(frozen=True)
class Side:
    """One engine's view of the split."""

    ids_around_split: list[int]
    logprob_gap: float | None = None
    """How much it preferred its own token to the other engine's."""
    gap_is_lower_bound: bool = False
    """The other engine's token was not among this one's likeliest."""


@dataclass(frozen=True)
class Comparison:
    outcome: Outcome
    exact: bool
    reference_length: int
    fork_length: int
    agreement_prefix: int
    logprob_drift: float
    """The largest difference in a shared token's logprob."""
    first_divergence: int | None = None
    window_start: int | None = None
    reference: Side | None = None
    fork: Side | None = None


@dataclass(frozen=True)
class Summary:
    exact_fraction: float
    min_agreement_prefix: int
    mean_agreement_prefix: float

    @classmethod
    def of(cls, comparisons: Sequence[Comparison]) -> "Summary":
        prefixes = [comparison.agreement_prefix for comparison in comparisons]
        return cls(fmean(c.exact for c in comparisons), min(prefixes), fmean(prefixes))


def _side(own: Answer, other: Answer, split: int, start: int) -> Side:
    excerpt = own.token_ids[start : start + EXCERPT]
    if split == min(len(own.token_ids), len(other.token_ids)):
        return Side(excerpt)
    logprobs, rival = own.logprobs[split], other.token_ids[split]
    gap = logprobs[own.token_ids[split]] - logprobs.get(rival, min(logprobs.values()))
    return Side(excerpt, gap, rival not in logprobs)


def compare(reference: Answer, fork: Answer, near_tie: float) -> Comparison:
    lengths = len(reference.token_ids), len(fork.token_ids)
    pairs = enumerate(zip(reference.token_ids, fork.token_ids, strict=False))
    split = next((index for index, (a, b) in pairs if a != b), min(lengths))
    drift = max(
        (
            abs(reference.logprobs[index][token] - fork.logprobs[index][token])
            for index, token in enumerate(fork.token_ids[:split])
        ),
        default=0.0,
    )
    if split == max(lengths):
        return Comparison("exact", True, *lengths, split, drift)

    start = max(0, split - EXCERPT // 2)
    sides = _side(reference, fork, split, start), _side(fork, reference, split, start)
    outcome: Outcome = "disagreement"
    if split == min(lengths):
        outcome = "truncation"
    elif all(
        not side.gap_is_lower_bound and abs(side.logprob_gap or 0) <= near_tie
        for side in sides
    ):
        outcome = "near-tie"
    return Comparison(outcome, False, *lengths, split, drift, split, start, *sides)
