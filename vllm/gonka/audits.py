"""The network's rule for an audit, which the server and `vllm poc audit` both apply.

A token is a miss if the seeded noise picks another one, and its gap is how far it fell
short. Honest executors miss a few, narrowly, because devices round differently.
"""

import math

# The allowance stands so many standard deviations above an honest executor's misses,
# which therefore exceed it at about this rate.
_DEVIATIONS = 2.576
HONEST_FAILURE_RATE = 0.005


def allowance(count: int, rate: float) -> int:
    """The most of `count` trials that may fail, if an honest one fails at `rate`."""
    spread = _DEVIATIONS * math.sqrt(count * rate * (1 - rate))
    return math.floor(count * rate + spread + 0.5)


def passes(
    num_tokens: int, num_misses: int, max_gap: float, miss_rate: float, gap_limit: float
) -> bool:
    return num_misses <= allowance(num_tokens, miss_rate) and max_gap <= gap_limit
