"""How many of a decode round's nonces should begin now. It needs no engine to run.

A nonce is worth nothing until it ends, and is paid only if it ends inside the window.
So a wave is the largest that meets four limits:

- It fits the KV cache beside the older waves, at every turn until it ends. A young
  nonce holds less than an old one, so staggered waves fit more nonces.
- It is no more than its share of those, so that the waves stay evenly spaced.
- It lets the early share end within the window's first third.
- It ends before the window closes.

A turn gives each running nonce one decode step, and a nonce's age counts its turns.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm.poc.engine.costs import Costs

Ages = Mapping[int, int]
"""The number of running nonces of each age."""

_NUMS_WAVES = 2, 4, 8
# The network asks for half its hosts' median share, which is 0.2 to 0.3.
_EARLY_SHARE = 0.21
# Waves are planned as if they would take this much longer than their costs say.
_CAUTION = 1.02
# Staggering may cost this share of the pay if the window closes unforeseen.
_MOST_RISK = 0.015
# The stagger in use is favoured by this share, since a change disturbs the spacing.
_LOYALTY = 0.01
# New prompts must not hold up a wave that has less than this part of its turns left.
_NEARLY_DONE = 1 / 32


class _Stagger(NamedTuple):
    """Waves of one size that run side by side."""

    num_waves: int
    size: int
    spacing: int
    """The turns from one wave's start to the next's."""


class Pacer:
    def __init__(
        self, blocks: Sequence[int], num_blocks: int, largest: int, lag: int = 1
    ) -> None:
        """`blocks` is what a nonce holds at each age, and `largest` limits a batch.

        A nonce's blocks come free `lag` turns after its last was launched.
        """
        self._num_turns, self._lag = len(blocks) - 1, lag
        self._blocks = np.array([*blocks, *[blocks[-1]] * lag]).clip(1)
        self._blocks[0] = self._blocks[1]
        self._num_blocks, self._largest = num_blocks, largest
        self.wave_size = max(1, self._fitting({}))
        """The most nonces that can begin together."""
        self._staggers = [_Stagger(1, self.wave_size, self._num_turns)]
        self._staggers += [s for n in _NUMS_WAVES if (s := self._spread(n)).size]
        self._stagger = self._staggers[0]

    def _spread(self, num_waves: int) -> _Stagger:
        # With the lag in every gap, waves that enter a new KV block do so only after
        # the oldest has freed its own.
        spacing = -(-self._num_turns // num_waves) + self._lag
        held = np.zeros(num_waves * spacing, int)
        held[: len(self._blocks) - 1] = self._blocks[1:]
        most = held.reshape(num_waves, spacing).sum(axis=0).max()
        size = min(self._num_blocks // int(most), self._largest // num_waves)
        return _Stagger(num_waves, size, spacing)

    def room(
        self,
        ages: Ages,
        num_ended: int,
        now: float,
        closes: Sequence[float],
        costs: Costs,
    ) -> int:
        """`now` and the window's likely `closes` are seconds from the round's start."""
        if max(ages, default=0) > self._num_turns * (1 - _NEARLY_DONE):
            return 0
        window = closes[0]
        stagger = self._stagger = self._choose(num_ended, now, window, costs)
        room = self._fitting(ages)
        if stagger.num_waves > 1:
            young = sum(n for age, n in ages.items() if age < stagger.spacing)
            # A few nonces that came ahead of the rest are not a wave.
            if young - ages.get(0, 0) > stagger.size / 2:
                return 0
            room = min(room, stagger.size - young)

        deadlines = [(close, self._num_turns) for close in closes]
        if (lacking := self._early(stagger, window, costs) - num_ended) > 0:
            deadlines.append((window / 3, self._turns_until(lacking, ages)))
        for end, num_turns in deadlines:
            # Once no wave can end in time, go on at the full rate: the estimate may be
            # too short, and some rounds last for hours.
            could_end = any(ages) or self._in_time({}, num_turns, end - now, costs) > 0
            if now < end and could_end:
                room = min(room, self._in_time(ages, num_turns, end - now, costs))
        return max(room, 0 if ages else 1)

    def _rate(self, stagger: _Stagger, costs: Costs) -> float:
        """Nonces a second, in the long run."""
        shared = stagger.spacing * costs.turn + costs.pause
        return 1 / (
            costs.prompt + self._num_turns * costs.token + shared / stagger.size
        )

    def _early(self, stagger: _Stagger, window: float, costs: Costs) -> float:
        """The nonces that should end in the window's first third."""
        return _EARLY_SHARE * window * self._rate(stagger, costs)

    def _choose(
        self, num_ended: int, now: float, window: float, costs: Costs
    ) -> _Stagger:
        """The fastest stagger that is safe.

        More waves are faster, but leave more work unfinished at any moment. That delays
        the early share, and is lost if the estimate of the close is wrong.
        """

        def ended_by(stagger: _Stagger, seconds: float, is_foreseen: bool) -> float:
            spread = 1 - 1 / stagger.num_waves
            rate = self._rate(stagger, costs) * (
                1 + _LOYALTY * (stagger is self._stagger)
            )
            # The batch is half empty while it fills, and again while it drains.
            filling = rate * spread * self._num_turns * costs.turn / 2
            unfinished = stagger.num_waves * stagger.size * (0.5 + spread / 4)
            return rate * seconds - filling - (filling if is_foreseen else unfinished)

        whole, *others = self._staggers
        horizon = max(window, now)
        least = (1 - _MOST_RISK) * ended_by(whole, horizon, False)
        safe = [
            stagger
            for stagger in others
            if ended_by(stagger, horizon, False) >= least
            and max(num_ended, ended_by(stagger, window / 3, False))
            >= self._early(stagger, window, costs)
        ]
        return max([whole, *safe], key=lambda each: ended_by(each, horizon, True))

    def _fitting(self, ages: Ages) -> int:
        free = np.full(len(self._blocks), self._num_blocks)
        for age, count in ages.items():
            free[: len(free) - age] -= count * self._blocks[age:]
        num_slots = self._largest - sum(ages.values())
        return min(num_slots, int((free // self._blocks).min()))

    def _turns_until(self, num_nonces: float, ages: Ages) -> int:
        """The turns after which that many more have ended, new nonces included."""
        for age in sorted(ages, reverse=True):
            if (num_nonces := num_nonces - ages[age]) <= 0:
                return self._num_turns - age
        return self._num_turns

    def _in_time(self, ages: Ages, num_turns: int, seconds: float, costs: Costs) -> int:
        """The most new nonces with which that many turns take no longer."""
        steps = sum(n * min(num_turns, self._num_turns - a) for a, n in ages.items())
        turn, step = costs.growth * costs.turn, costs.growth * costs.token
        spare = seconds / _CAUTION - costs.pause - num_turns * turn - steps * step
        return int(spare / (costs.prompt + num_turns * step))
