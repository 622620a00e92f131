"""How the network's validators score the replay of an answer.

A position is a token of the answer, given as its top entries: logprobs by token.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from vllm.gonka.models import ChatRules

TokenT = TypeVar("TokenT", bound=Hashable)

MASKED = -9999.0
"""The logprob of a token that the sampler could not have picked."""
CEILING = 0.30
CEILING_SHARE = 0.02
"""The share of an answer's positions whose distance may exceed `CEILING`."""
SUPPORT_SHARE = 0.03
"""The share of an answer's tokens that may be masked."""
_ALWAYS_ABOVE_CEILING = 3
_LEAST_LENGTH = 100
_SLACK = 0.10


def distance(
    executor: Mapping[TokenT, float], validator: Mapping[TokenT, float]
) -> float:
    """Of one position. Each side must list at least one token."""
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


def similarity(distances: Sequence[float]) -> float:
    """About 1 less the mean distance. A short answer, which varies more, is spared."""
    total, count = sum(distances), max(len(distances), 1)
    spared = total / count - _SLACK / math.sqrt(count)
    return 1 - max(spared, total / max(count, _LEAST_LENGTH))


@dataclass(frozen=True)
class Vote:
    """A validator's. A limit is None where the model's rules have none."""

    similarity: float
    similarity_limit: float
    n_above_ceiling: int
    n_above_ceiling_allowed: int | None
    n_masked: int
    n_masked_allowed: int | None

    def _counts(self) -> list[tuple[int, int]]:
        pairs = [
            (self.n_above_ceiling, self.n_above_ceiling_allowed),
            (self.n_masked, self.n_masked_allowed),
        ]
        return [(count, most) for count, most in pairs if most is not None]

    @property
    def is_valid(self) -> bool:
        is_similar = self.similarity > self.similarity_limit
        return is_similar and all(count <= most for count, most in self._counts())

    @property
    def nearness(self) -> float:
        """To being invalid by the nearest rule, which happens at 1."""
        shares = [count / (most + 1) for count, most in self._counts()]
        return max([(1 - self.similarity) / (1 - self.similarity_limit), *shares])


def vote(
    rules: ChatRules,
    distances: Sequence[float],
    num_masked: int,
    *,
    is_processed: bool,
    narrow: bool,
) -> Vote:
    """`num_masked` counts the answer's tokens that read `MASKED` in the replay."""
    count = len(distances)
    least = _ALWAYS_ABOVE_CEILING if is_processed else 0
    most_above = max(math.floor(CEILING_SHARE * count), least)
    return Vote(
        similarity(distances),
        rules.similarity,
        sum(each > CEILING for each in distances),
        most_above if rules.judges_positions else None,
        num_masked,
        most_masked(count, narrow) if rules.judges_positions else None,
    )
