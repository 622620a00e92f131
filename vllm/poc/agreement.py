"""Whether a path's results agree with the plain path's, as far as rounding allows.

FP8 and MoE models make much of a rounding, so no fixed limit would do. Each sampled
nonce therefore has two figures. Its *gap* is how far the path's result is from the
plain one. Its *floor* is how far the plain path is from itself, in another batch and
with inputs that differ by a rounding step. A gap is *far* if it is well beyond the
usual floor.

An honest path has a few far gaps too, so they are weighed by Wald's sequential test. It
passes a clean first sample at once, and asks for more nonces only in doubt.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

# The share of far gaps that an honest path stays below, and that of a wrong one. The
# test leans to "wrong" from about 17%, and the network convicts from 15.5%.
_HONEST, _WRONG = 0.08, 0.3
_FAR, _NEAR = math.log(_WRONG / _HONEST), math.log((1 - _WRONG) / (1 - _HONEST))
# By Wald's bound, an honest path fails at most once in 10,000 checks.
_FAIL, _PASS = math.log(10_000), -1.0
MAX_NONCES = 256
# The plain path is not condemned on fewer, since that stops the host from earning.
_LEAST_TO_REFUSE = 16


class Outcome(Enum):
    AGREES = "agrees with the plain path"
    DIFFERS = "differs from the plain path"
    NOT_FINITE = "the plain path's results are not finite"
    NOT_REPEATABLE = "the plain path's results are not repeatable"


@dataclass(frozen=True)
class Scale:
    """The sizes of gap that matter, for one kind of result."""

    harmless: float
    """Never far, however exact the plain path is."""
    harmful: float
    """Far, unless the floor itself comes near it."""
    unrelated: float
    """Usual between results that have nothing to do with each other."""

    def judged_at(self, threshold: float | None) -> "Scale":
        return self if threshold is None else replace(self, harmful=threshold)

    def limit(self, floors: np.ndarray) -> float:
        usual = float(np.quantile(floors, 0.9))
        limit = min(max(self.harmful, 1.25 * usual), 3 * usual, 0.75 * self.unrelated)
        return max(limit, self.harmless)


VECTORS = Scale(0.01, 0.9, 1.41)
"""The distance between two vectors."""
SCORES = Scale(0.0006, 0.056, 0.088)
"""The root mean square of the difference between two rows of margins."""
MARGINS = Scale(0.005, 0.06, 0.2)
"""The largest margin of a trajectory."""


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    figures: str = ""

    def __str__(self) -> str:
        return self.outcome.value + (f" ({self.figures})" if self.figures else "")


def weigh(
    gaps: np.ndarray, floors: np.ndarray, scale: Scale, is_all: bool = False
) -> Finding | None:
    """None asks for more nonces, unless `is_all` says that there are no more.

    A figure is not finite where a result that it comes from was not.
    """
    is_all = is_all or len(gaps) >= MAX_NONCES
    usable = np.isfinite(floors)
    trouble = None
    if 2 * usable.sum() < len(floors):
        trouble = Finding(Outcome.NOT_FINITE, f"{(~usable).sum()} of {len(floors)}")
    elif (floor := np.median(floors[usable])) > scale.harmful:
        trouble = Finding(Outcome.NOT_REPEATABLE, f"two runs are {floor:.2g} apart")
    if trouble is not None:
        return trouble if is_all or len(floors) >= _LEAST_TO_REFUSE else None

    gaps, limit = gaps[usable], scale.limit(floors[usable])
    num_far = int((~(gaps <= limit)).sum())
    evidence = num_far * _FAR + (len(gaps) - num_far) * _NEAR
    if _PASS < evidence < _FAIL and not is_all:
        return None
    # With no more nonces to ask for, a doubt must be a strong one to cost the path.
    outcome = Outcome.DIFFERS if evidence >= _FAIL / 2 else Outcome.AGREES
    return Finding(outcome, f"{num_far} of {len(gaps)} nonces beyond {limit:.2g}")
