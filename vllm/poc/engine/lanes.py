"""The nonces in the scheduler, in two lanes that never share a step.

A nonce is urgent if a vote or a waiting caller depends on it. Behind a round's nonces,
it would wait for whole waves to end. So urgent nonces have a lane of their own, which
goes first, and the other lane keeps a share of the time.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from itertools import chain

from vllm.poc.engine.waves import Clock, Lineup, Waves
from vllm.v1.nonce import NonceParams
from vllm.v1.request import Request

# The part of PoC's time that a round keeps while there are urgent nonces.
_ORDINARY_SHARE = 0.25
# An ordinary lane that could run nothing is tried again when it has earned this much.
_RETRY_SECONDS = 0.05


def nonce_of(request: Request) -> NonceParams:
    assert request.poc is not None
    return request.poc


class Lane:
    def __init__(self, waves: Waves) -> None:
        self.waves = waves
        self.waiting: OrderedDict[str, Request] = OrderedDict()
        self.num_nonces = 0
        """Those that wait, and those that run."""
        self._step_keys: Counter[Hashable] = Counter()

    def add(self, request: Request, now: float) -> None:
        self.waves.progress.arrived(nonce_of(request), now)
        self.waiting[request.request_id] = request
        self.num_nonces += 1
        self._step_keys[nonce_of(request).step_key] += 1

    def put_back(self, preempted: Request) -> None:
        self.waiting[preempted.request_id] = preempted
        self.waiting.move_to_end(preempted.request_id, last=False)
        self.waves.is_full = True

    def remove(self, request: Request) -> None:
        self.waiting.pop(request.request_id, None)
        self.num_nonces -= 1
        self._step_keys -= Counter([nonce_of(request).step_key])
        self.waves.progress.ended(nonce_of(request))

    def has_work(self, may_enter: bool) -> bool:
        return self.num_nonces > (0 if may_enter else len(self.waiting))

    def line_up(
        self, running: list[Request], may_enter: bool, clock: Clock
    ) -> tuple[NonceParams, Lineup]:
        """The lane's next step, and a nonce that stands for all those in it."""
        waiting: Iterable[Request] = self.waiting.values() if may_enter else ()
        # The oldest nonce with work left decides which block hash this step serves.
        unfinished = (
            r for r in running if r.num_computed_tokens < nonce_of(r).num_positions
        )
        leader = next(chain(unfinished, waiting, running))
        oldest = next(iter(waiting), leader)
        if len(self._step_keys) > 1:
            key = nonce_of(leader).step_key
            running = [r for r in running if nonce_of(r).step_key == key]
            waiting = (r for r in waiting if nonce_of(r).step_key == key)
            # The longest-waiting nonce cannot share these steps. Admit no more until
            # the running ones end, or a round would keep it out for ever.
            if nonce_of(oldest).step_key != key:
                waiting, oldest = (), leader
        if nonce_of(leader).chain:
            lineup = self.waves.line_up_decode(running, waiting, oldest, clock)
        else:
            lineup = self.waves.line_up_prefill(running, waiting)
        return nonce_of(leader), lineup


class Lanes:
    def __init__(self, make_waves: Callable[[], Waves]) -> None:
        self.urgent, self.ordinary = Lane(make_waves()), Lane(make_waves())
        self._owed_seconds = 0.0

    @property
    def num_nonces(self) -> int:
        return self.urgent.num_nonces + self.ordinary.num_nonces

    @property
    def num_waiting(self) -> int:
        return len(self.urgent.waiting) + len(self.ordinary.waiting)

    def of(self, request: Request) -> Lane:
        return self.urgent if nonce_of(request).is_urgent else self.ordinary

    def next(self, may_enter: bool) -> Lane:
        if not self.urgent.has_work(may_enter):
            return self.ordinary
        is_owed = self._owed_seconds > 0 and self.ordinary.has_work(may_enter)
        return self.ordinary if is_owed else self.urgent

    def found_no_room(self, lane: Lane) -> None:
        if lane is self.ordinary:
            self._owed_seconds = min(self._owed_seconds, -_RETRY_SECONDS)

    def charge(self, lane: Lane, seconds: float) -> None:
        """Account for a finished step."""
        if self.urgent.num_nonces and self.ordinary.num_nonces:
            self._owed_seconds += (_ORDINARY_SHARE - (lane is self.ordinary)) * seconds
