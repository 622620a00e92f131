"""How the network's validators score the replay of an answer.

A position is a token of the answer, given as its top entries: logprobs by token.
"""

import math
from collections.abc import Hashable, Mapping
from typing import TypeVar

import numpy as np

TokenT = TypeVar("TokenT", bound=Hashable)

MASKED = -9999.0
"""The logprob of a token that the sampler could not have picked."""
CEILING = 0.30
CEILING_SHARE = 0.02
"""The share of an answer's positions whose distance may exceed `CEILING`."""
SUPPORT_SHARE = 0.03
"""The share of an answer's tokens that may be masked."""


def distance(
    executor: Mapping[TokenT, float], validator: Mapping[TokenT, float]
) -> float:
    """Of one position. An answer's similarity is about 1 less the mean of these."""
    lowest, *higher = sorted(executor.values())
    unlisted = lowest - (higher[0] - lowest if higher else 0)
    ours = np.array(list(validator.values()))
    theirs = np.array([executor.get(token, unlisted) for token in validator])
    return float(np.mean(abs(ours - theirs) / (1e-6 + abs(ours) + abs(theirs)) / 2))


def is_narrow(temperature: float, top_k: int, top_p: float, min_p: float) -> bool:
    """Whether a sampler keeps so few tokens that rounding often masks an honest one."""
    return 0 < top_k < 40 or min_p > 0 or top_p < (1 if temperature < 0.7 else 0.95)


def most_masked(num_tokens: int, narrow: bool) -> int:
    """The support rule: how many of an answer's tokens may be masked in its replay."""
    return max(1, num_tokens // 2 if narrow else math.ceil(SUPPORT_SHARE * num_tokens))
