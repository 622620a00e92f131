"""Follow a decode round in the scheduler, so that `pacing` can size its waves."""

import math
from collections import Counter
from collections.abc import Iterable

from vllm.poc.engine.costs import Load, StepTimes
from vllm.poc.engine.pacing import Pacer
from vllm.v1.nonce import NonceParams
from vllm.v1.request import Request

# The round's share of the engine is judged from about this long.
_RECENT_SECONDS = 10
_MOST_SLOWDOWN = 100


class Progress:
    def __init__(self, num_stages: int) -> None:
        self._num_stages = num_stages
        self._serial, self._start, self._num_ended = -1, math.inf, 0
        self._recent = self._recent_own = 0.0
        # The times are kept from one round to the next of the same kind.
        self._kind: object = None
        self._times = StepTimes(1, 1, num_stages)

    def arrived(self, nonce: NonceParams, now: float) -> None:
        if nonce.window is None or nonce.chain is None:
            return
        if nonce.window.serial > self._serial:
            self._serial, self._start, self._num_ended = nonce.window.serial, now, 0
            self._recent = self._recent_own = 0.0
        # The API server may have another clock. The quickest nonce tells it best.
        if nonce.window.serial == self._serial:
            self._start = min(self._start, now - nonce.window.elapsed)
        shape = nonce.seq_len, nonce.chain.max_tokens
        if self._kind != (shape, nonce.way):
            self._kind = shape, nonce.way
            self._times = StepTimes(*shape, self._num_stages)

    def ended(self, nonce: NonceParams) -> None:
        if nonce.window is not None and nonce.window.serial == self._serial:
            self._num_ended += 1

    def timed(self, load: Load | None, seconds: float) -> None:
        """A step has ended. It has no `load` if it was other work's."""
        fading = math.exp(-seconds / _RECENT_SECONDS)
        self._recent = fading * self._recent + seconds
        self._recent_own *= fading
        if load is not None:
            self._recent_own += seconds
            self._times.add(load, seconds)

    def room(
        self,
        pacer: Pacer,
        nonce: NonceParams,
        running: list[Request],
        now: float,
        in_flight: Iterable[Load],
    ) -> int | None:
        """How many like `nonce` should begin. None if no plan can be made for them."""
        if nonce.window is None or (costs := self._times.costs()) is None:
            return None
        ages: Counter[int] = Counter()
        for position, count in Counter(r.num_computed_tokens for r in running).items():
            ages[
                min(max(position, nonce.seq_len), nonce.num_positions) - nonce.seq_len
            ] += count
        now += sum(self._times.seconds(load, costs) for load in in_flight)
        if self._recent_own > 0:
            costs = costs.times(min(_MOST_SLOWDOWN, self._recent / self._recent_own))
        elapsed = now - self._start
        return pacer.room(ages, self._num_ended, elapsed, nonce.window.closes, costs)
