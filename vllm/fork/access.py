"""Who may use the engine now, and on which weights.

A feature reports what it is doing with `set`, and asks before it starts anything. It
must start without awaiting after a yes, as the answer holds only until then.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from enum import Enum, auto
from http import HTTPStatus
from typing import TYPE_CHECKING

from vllm.exceptions import GracefulHTTPError

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest

ROUND_ACTIVE = "poc_generation_active"


class State(Enum):
    """Several can hold at once. A value is the text of a refusal, around a detail."""

    STOPPING = "the server is shutting down"
    ROUND = "a Proof of Compute round is running"
    ROUND_OWNS_ENGINE = ROUND_ACTIVE + ": {}"
    JOBS = "a Proof of Compute job is running"
    SWITCHING = "the weights are being switched"
    PERTURBED = "the weights are perturbed ({})"
    MIXED = "a weight switch failed and could not be undone; POST /reset"


class Use(Enum):
    INFERENCE = auto()
    REPLAY = auto()
    """Inference whose answer is a vote on another host."""
    JOB = auto()
    """Nonces computed for a caller, who is told on which weights."""
    PROOF = auto()
    """A round or a validation: on other weights it would lose income or vote wrong."""
    SWITCH = auto()

    @staticmethod
    def of(request: "EngineCoreRequest") -> "Use":
        return Use.REPLAY if request.chat_plan.replay else Use.INFERENCE


WAIT = None
_LATER, _CONFLICT = HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.CONFLICT

# In each row the first state that holds decides. If none does, the use goes ahead.
RULES: dict[Use, dict[State, HTTPStatus | None]] = {
    Use.INFERENCE: {
        State.STOPPING: _LATER,
        State.ROUND_OWNS_ENGINE: _LATER,
        State.SWITCHING: WAIT,
        State.MIXED: _LATER,
    },
    Use.REPLAY: {
        State.STOPPING: _LATER,
        State.ROUND_OWNS_ENGINE: _LATER,
        State.SWITCHING: _LATER,
        State.PERTURBED: _LATER,
    },
    Use.JOB: {State.STOPPING: _LATER, State.SWITCHING: WAIT, State.MIXED: _LATER},
    Use.PROOF: {
        State.STOPPING: _LATER,
        State.SWITCHING: _CONFLICT,
        State.PERTURBED: _CONFLICT,
    },
    Use.SWITCH: {State.STOPPING: _LATER, State.ROUND: _CONFLICT, State.JOBS: _CONFLICT},
}

_in_group: ContextVar[bool] = ContextVar("in_group", default=False)


class Access:
    def __init__(self) -> None:
        self.states: dict[State, str] = {}
        """Those that hold, with their details. That of `PERTURBED` is the version."""
        self.num_groups = 0
        """Open `together` blocks. A switch lets them finish, as it does requests."""
        self.num_perturbations = 0
        """How often the weights have been switched to perturbed ones."""
        self.num_takeovers = 0
        """How many rounds have owned the engine, and aborted what was in it."""
        self._changed = asyncio.Event()

    @staticmethod
    def of(engine: object) -> "Access":
        """The one that the features of this engine client share."""
        if "access" not in vars(engine):
            vars(engine)["access"] = Access()
        return vars(engine)["access"]

    def set(self, state: State, holds: bool, detail: str = "") -> None:
        if holds:
            if state is State.ROUND_OWNS_ENGINE and state not in self.states:
                self.num_takeovers += 1
            self.states[state] = detail
            self.num_perturbations += state is State.PERTURBED
        else:
            self.states.pop(state, None)
        self._changed.set()
        self._changed.clear()

    async def wait_for(self, condition: Callable[[], bool]) -> None:
        """`condition` is asked again whenever a state changes."""
        while not condition():
            await self._changed.wait()

    async def until(self, state: State, holds: bool) -> None:
        await self.wait_for(lambda: (state in self.states) == holds)

    async def wait_out_switch(self) -> None:
        await self.until(State.SWITCHING, False)

    def check(self, use: Use) -> bool:
        """Raise if `use` is refused. False if it has to wait."""
        for state, status in RULES[use].items():
            if state in self.states:
                if status is WAIT:
                    return False
                raise self._refusal(state, status)
        return True

    def _refusal(self, state: State, status: HTTPStatus) -> GracefulHTTPError:
        return GracefulHTTPError(state.value.format(self.states[state]), status)

    async def admit(self, use: Use) -> None:
        """Wait until `use` may start, or raise."""
        while not self.check(use) and not _in_group.get():
            await self._changed.wait()

    @asynccontextmanager
    async def together(self) -> AsyncIterator[None]:
        """Engine requests that are made inside all run on the same weights."""
        await self.admit(Use.INFERENCE)
        self.num_groups += 1
        token = _in_group.set(True)
        try:
            yield
        finally:
            _in_group.reset(token)
            self.num_groups -= 1
