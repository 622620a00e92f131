"""The window in which a round's nonces are paid: how long it is, and what it earned.

No request states its length. But the receiver refuses callbacks once it has closed, so
each round tells the length for the next.
"""

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from itertools import count
from statistics import median_high, median_low
from typing import NamedTuple

from vllm.v1.nonce import Window

_NUM_REMEMBERED = 5
# A shorter round is somebody's test, and one of this many windows has no such close.
_SHORTEST_SECONDS, _MOST_WINDOWS = 30.0, 3
# Lengths within this fraction of each other are of the same kind of window.
_ALIKE = 0.1
# Blocks come at uneven times, so a window may close a little sooner than usual.
_SOONER = 0.989
# The close is looked for between these multiples of its estimate.
_SEARCHED = 0.8, 1.5


class Windows:
    """The lengths of the last few windows."""

    def __init__(self, first: float) -> None:
        self._first = first
        self._lengths = deque([first], _NUM_REMEMBERED)
        self._serials = count()

    def learn(self, seconds: float) -> None:
        shortest = min(_SHORTEST_SECONDS, self._first / 2)
        if shortest <= seconds <= _MOST_WINDOWS * self._first:
            self._lengths.append(seconds)

    def closes(self) -> tuple[float, ...]:
        """The times by which a round's waves should have ended."""
        middle = median_low(self._lengths), median_high(self._lengths)
        usual = min(middle, key=lambda seconds: abs(seconds - self._first))
        alike = [s for s in self._lengths if abs(s - usual) <= _ALIKE * usual]
        # The shortest alone may be a round that was cut short.
        close = min(max(sorted(alike)[:2]), _SOONER * usual)
        if close > (1 - _ALIKE) * self._first:
            return (close,)
        # If those rounds were only cut short, the next one still has its whole window.
        return close, _SOONER * self._first

    def open(self, work: Callable[[], float]) -> "Tally":
        return Tally(next(self._serials), self.closes(), work)


class Earnings(NamedTuple):
    seconds: float
    """The window's length, as far as the round showed it."""
    num_delivered: int
    early_share: float
    """The share of those that was delivered in the window's first third."""
    num_lost: float
    """The work done in the window and never paid for, in nonces."""


class Moment(NamedTuple):
    elapsed: float
    work: float


class Tally:
    """One round's clock, and what its receiver has accepted."""

    def __init__(
        self, serial: int, closes: tuple[float, ...], work: Callable[[], float]
    ) -> None:
        """`work` gives the nonces computed so far, with parts of unfinished ones."""
        self._serial, self._closes, self._work = serial, closes, work
        self._start = time.monotonic()
        self._stop: Moment | None = None
        self._last_accepted: Moment | None = None
        self._last_sent, self._is_refused = 0.0, False
        self.num_delivered = 0
        self._history = [(0.0, 0)]

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def window(self) -> Window:
        return Window(self._serial, self.elapsed, self._closes)

    @property
    def resolution(self) -> float:
        """How closely the time of the close is worth knowing."""
        return self._closes[0] / 200

    @property
    def is_close_unseen(self) -> bool:
        """Whether the window may have closed since the last post."""
        first, last = (share * self._closes[0] for share in _SEARCHED)
        return max(first, self._last_sent + self.resolution) <= self.elapsed <= last

    def _now(self) -> Moment:
        return self._stop or Moment(self.elapsed, self._work())

    def stop(self) -> None:
        self._stop = self._now()

    def send(self) -> Moment:
        self._last_sent = self.elapsed
        return self._now()

    def accepted(self, sent: Moment, num_new: int) -> None:
        self._last_accepted, self._is_refused = sent, False
        self.num_delivered += num_new
        # Entries thin out, so that a round of hours keeps a few thousand.
        if len(self._history) > 1 and sent.elapsed < 1.002 * self._history[-2][0]:
            self._history.pop()
        self._history.append((sent.elapsed, self.num_delivered))

    def refused(self) -> None:
        self._is_refused = True

    def earnings(self) -> Earnings:
        close = (self._is_refused and self._last_accepted) or self._now()
        first_later = bisect_right(self._history, close.elapsed / 3, key=lambda e: e[0])
        early = self._history[first_later - 1][1]
        return Earnings(
            close.elapsed,
            self.num_delivered,
            early / max(1, self.num_delivered),
            max(0.0, close.work - self.num_delivered),
        )
