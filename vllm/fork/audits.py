"""The network's rule for an audit, which the server and `vllm poc audit` both apply.

A token is a miss if the seeded noise picks another one, and its gap is how far it fell
short. Honest executors miss a few, narrowly, because devices round differently.
"""

import math
from dataclasses import dataclass

# The allowance stands so many standard deviations above an honest executor's misses,
# which therefore exceed it at about this rate.
_DEVIATIONS = 2.576
HONEST_FAILURE_RATE = 0.005


def allowance(count: int, rate: float) -> int:
    """The most of `count` trials that may fail, if an honest one fails at `rate`."""
    spread = _DEVIATIONS * math.sqrt(count * rate * (1 - rate))
    return math.floor(count * rate + spread + 0.5)


@dataclass(frozen=True)
class Rule:
    miss_rate: float
    gap_limit: float

    def allowance(self, num_tokens: int) -> int:
        return allowance(num_tokens, self.miss_rate)

    def passes(self, num_tokens: int, num_misses: int, max_gap: float) -> bool:
        return num_misses <= self.allowance(num_tokens) and max_gap <= self.gap_limit


RULES = {"minimax": Rule(0.06, 5), "deepseek": Rule(0.05, 5), "glm": Rule(0.04, 5.5)}
OTHER_MODELS = Rule(0.06, 5.5)
"""The more lenient of each figure, for a model that the network does not run."""
