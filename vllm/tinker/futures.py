"""Samples that the SDK has submitted, and their results until it collects them.

A result that nobody has collected is never dropped to make room: new work is refused.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from http import HTTPStatus

from vllm.tinker.errors import AbortedError, SampleError

MAX_PENDING_SAMPLES = 32_768
MAX_PENDING_TOKENS = 2**27
MAX_FUTURES = 100_000
MAX_RESULT_BYTES = 512 << 20
IDLE_S = 600.0


@dataclass
class Future:
    session_id: str
    digest: bytes
    num_samples: int
    num_tokens: int
    """The prompt tokens of all its samples, as each sample holds a copy."""
    last_used: float
    task: asyncio.Task[None] = field(init=False)
    outcome: bytes | SampleError | None = None

    @property
    def num_bytes(self) -> int:
        return len(self.outcome) if isinstance(self.outcome, bytes) else 0


class Futures:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._futures: dict[str, Future] = {}
        # Collected results, oldest first. They are kept in case the reply was lost, and
        # are the first to be dropped for room.
        self._collected: OrderedDict[str, None] = OrderedDict()
        self._num_pending_samples = 0
        self._num_pending_tokens = 0
        self._num_bytes = 0

    def is_retry(self, request_id: str, digest: bytes) -> bool:
        if (future := self._futures.get(request_id)) is None:
            return False
        if future.digest != digest:
            raise SampleError(
                HTTPStatus.BAD_REQUEST, "seq_id: already used for a different request"
            )
        future.last_used = self._clock()
        return True

    def start(
        self,
        request_id: str,
        work: Callable[[], Awaitable[bytes]],
        *,
        session_id: str,
        digest: bytes,
        num_samples: int,
        prompt_len: int,
    ) -> None:
        num_tokens = num_samples * prompt_len
        future = Future(session_id, digest, num_samples, num_tokens, self._clock())
        self._make_room(future)
        future.task = asyncio.create_task(self._run(request_id, future, work))
        self._futures[request_id] = future
        self._count_pending(future, +1)

    async def collect(
        self, request_id: str, wait_s: float
    ) -> bytes | SampleError | None:
        """The outcome, or None if there is none yet.

        Cancelling this call does not cancel the sample.
        """
        future = self._find(request_id)
        if future.outcome is None:
            await asyncio.wait([future.task], timeout=wait_s)
            if self._futures.get(request_id) is not future:
                return AbortedError(message="the sample was cancelled")
        if future.outcome is not None:
            self._collected[request_id] = None
        return future.outcome

    def drop(self, request_id: str) -> None:
        if (future := self._futures.pop(request_id, None)) is None:
            return
        self._collected.pop(request_id, None)
        self._num_bytes -= future.num_bytes
        if future.outcome is None:
            self._count_pending(future, -1)
            future.task.cancel()

    def drop_where(self, condition: Callable[[Future], bool]) -> None:
        for request_id in [k for k, f in self._futures.items() if condition(f)]:
            self.drop(request_id)

    def sweep(self) -> None:
        oldest = self._clock() - IDLE_S
        self.drop_where(lambda future: future.last_used < oldest)

    def _find(self, request_id: str) -> Future:
        if (future := self._futures.get(request_id)) is None:
            # On this status the SDK submits the sample again.
            raise SampleError(
                HTTPStatus.GONE, "request_id: unknown, cancelled or expired"
            )
        future.last_used = self._clock()
        return future

    def _count_pending(self, future: Future, sign: int) -> None:
        self._num_pending_samples += sign * future.num_samples
        self._num_pending_tokens += sign * future.num_tokens

    def _make_room(self, future: Future) -> None:
        # A request that exceeds the limit by itself is let in when nothing else is
        # pending, or it could never run.
        if 0 < self._num_pending_tokens > MAX_PENDING_TOKENS - future.num_tokens:
            raise SampleError(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"more than {MAX_PENDING_TOKENS} prompt tokens would be pending",
            )
        if self._num_pending_samples + future.num_samples > MAX_PENDING_SAMPLES:
            raise SampleError(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"more than {MAX_PENDING_SAMPLES} samples would be pending",
            )
        while len(self._futures) >= MAX_FUTURES or self._num_bytes >= MAX_RESULT_BYTES:
            if not self._collected:
                raise SampleError(
                    HTTPStatus.TOO_MANY_REQUESTS, "too many results are uncollected"
                )
            self.drop(next(iter(self._collected)))

    async def _run(
        self, request_id: str, future: Future, work: Callable[[], Awaitable[bytes]]
    ) -> None:
        outcome: bytes | SampleError
        try:
            outcome = await work()
        except SampleError as error:
            # The error is copied, as its traceback would keep the prompt alive.
            outcome = type(error)(error.status, error.message)
        if self._futures.get(request_id) is future:
            future.outcome, future.last_used = outcome, self._clock()
            self._count_pending(future, -1)
            self._num_bytes += future.num_bytes
