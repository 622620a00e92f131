"""The network's arithmetic, with the figures for GLM.

That model has the strictest rules for chat and for the decode scheme.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from statistics import fmean
from typing import Any

SAMPLE_SIZE = 200
THRESHOLDS = {"prefill": 0.44, "decode": 0.017}
P_MISMATCH = 0.1
FRAUD_THRESHOLD = 0.01
SIMILARITY = 0.951
MASKED = -9999
OTHERS_EARLY_SHARE = {"prefill": 1 / 3, "decode": 0.25}
"""That of the hosts that run the network's own engine."""


def is_fraud(n_mismatch: int, n_total: int) -> bool:
    tail = sum(
        math.comb(n_total, k) * P_MISMATCH**k * (1 - P_MISMATCH) ** (n_total - k)
        for k in range(n_mismatch, n_total + 1)
    )
    return tail < FRAUD_THRESHOLD


def least_early_share(shares_and_weights: Sequence[tuple[float, int]]) -> float:
    """Half the weighted median of the hosts' shares."""
    shares, weights = zip(*sorted(shares_and_weights), strict=True)
    below = zip(shares, accumulate(weights), strict=True)
    return next(share for share, total in below if 2 * total >= sum(weights)) / 2


@dataclass(frozen=True)
class Position:
    token: str
    logprob: float
    top: Mapping[str, float]


def distance(executor: Position, validator: Position) -> float:
    # A token that the executor does not list is no likelier than its last one.
    floor = min(executor.top.values())
    pairs = ((executor.top.get(token, floor), b) for token, b in validator.top.items())
    return fmean(abs(a - b) / (1e-6 + abs(a) + abs(b)) / 2 for a, b in pairs)


def is_narrow(request: Mapping[str, Any]) -> bool:
    top_p = request.get("top_p", 1)
    return (
        0 < request.get("top_k", 0) < 40
        or top_p < 0.95
        or request.get("min_p", 0) > 0
        or (top_p < 1 and request.get("temperature", 1) < 0.7)
    )


def broken_rule(
    request: Mapping[str, Any], answer: Sequence[Position], replay: Sequence[Position]
) -> str | None:
    """The rule by which a replay convicts the answer's executor, if any does."""
    n = len(answer)
    if len(replay) < n:
        return "length"
    pairs = list(zip(answer, replay[:n], strict=True))
    if any(a.token != b.token for a, b in pairs):
        return "tokens"
    distances = [distance(a, b) for a, b in pairs]
    total = sum(distances)
    if 1 - max(total / n - 0.1 / math.sqrt(n), total / max(n, 100)) <= SIMILARITY:
        return "similarity"
    is_processed = request["logprobs_mode"] == "processed_logprobs"
    if sum(d > 0.3 for d in distances) > max(2 * n // 100, 3 * is_processed):
        return "ceiling"
    allowed = n / 2 if is_narrow(request) else max(1, math.ceil(Fraction(3 * n, 100)))
    if sum(b.logprob <= MASKED for _, b in pairs) > allowed:
        return "support"
    return None
