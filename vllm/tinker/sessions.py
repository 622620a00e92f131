"""The SDK's sessions, which live while they send heartbeats or samples.

A sampling session is not stored: its id contains its session's id and its model. So a
trainer that makes one at every step costs no memory.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from http import HTTPStatus

from vllm.tinker.errors import SampleError
from vllm.tinker.futures import Futures
from vllm.utils import random_uuid

MAX_SESSIONS = 10_000
IDLE_S = 3600.0
SWEEP_S = 10.0


class Sessions:
    def __init__(
        self, futures: Futures, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.futures = futures
        self._clock = clock
        self._last_used: dict[str, float] = {}

    def create(self) -> str:
        if len(self._last_used) >= MAX_SESSIONS:
            raise SampleError(
                HTTPStatus.TOO_MANY_REQUESTS, f"{MAX_SESSIONS} sessions are open"
            )
        session_id = random_uuid()
        self._last_used[session_id] = self._clock()
        return session_id

    def use(self, session_id: str) -> None:
        if session_id not in self._last_used:
            raise SampleError(
                HTTPStatus.GONE,
                "the session has ended or expired, or the server has restarted: "
                "create a new ServiceClient",
            )
        self._last_used[session_id] = self._clock()

    def create_sampling(self, session_id: str, seq_id: int, model: str) -> str:
        self.use(session_id)
        return f"{session_id}:{seq_id}:{model}"

    def use_sampling(self, sampling_session_id: str) -> tuple[str, str]:
        """Its session's id, and its model."""
        session_id, _, rest = sampling_session_id.partition(":")
        self.use(session_id)
        if not (model := rest.partition(":")[2]):
            raise SampleError(HTTPStatus.BAD_REQUEST, "sampling_session_id: unknown")
        return session_id, model

    def end(self, session_ids: Collection[str]) -> None:
        for session_id in session_ids:
            self._last_used.pop(session_id, None)
        self.futures.drop_where(lambda future: future.session_id in session_ids)

    def sweep(self) -> None:
        oldest = self._clock() - IDLE_S
        if idle := {name for name, used in self._last_used.items() if used < oldest}:
            self.end(idle)
        self.futures.sweep()

    async def sweep_for_ever(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            self.sweep()

    def close(self) -> None:
        self.futures.drop_where(lambda _: True)
