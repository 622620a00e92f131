"""Deliver results. Every artifact ends as delivered, or as dropped with a reason."""

import asyncio
from collections import Counter, deque
from contextlib import suppress
from typing import Any

from yarl import URL

from vllm.config.poc import PocConfig
from vllm.logger import init_logger
from vllm.poc.artifacts import Artifact
from vllm.poc.service.metrics import DropReason, Metrics
from vllm.poc.service.transport import Outcome, Transport, backoff
from vllm.poc.service.urls import for_log

logger = init_logger(__name__)

MAX_ARTIFACTS_PER_POST = 10_000
_LONGEST_JOB_DELAY = 30.0
# The receiver stops accepting artifacts soon after a round, so the last tries do not
# back off further than this.
_LONGEST_LAST_DELAY = 0.5


class JobCallbacks:
    """Each job's one callback, retried a bounded number of times."""

    def __init__(
        self, config: PocConfig, transport: Transport, metrics: Metrics
    ) -> None:
        self._config = config
        self._transport = transport
        self._metrics = metrics
        # The deliveries, oldest first, with the number of nonces that each holds.
        self.pending: dict[asyncio.Task[DropReason | None], int] = {}
        self._num_nonces = 0

    def send(self, url: URL, payload: dict[str, Any], num_nonces: int) -> None:
        task = asyncio.create_task(self._deliver(url, payload))
        num_artifacts = len(payload.get("artifacts", ()))
        task.add_done_callback(lambda _: self._settle(task, url, num_artifacts))
        self.pending[task] = num_nonces
        self._num_nonces += num_nonces
        while len(self.pending) > self._config.callback_queue_size or (
            self._num_nonces > self._config.callback_max_artifacts
            and len(self.pending) > 1
        ):
            oldest = next(iter(self.pending))
            self._num_nonces -= self.pending.pop(oldest)
            oldest.cancel()

    async def _deliver(self, url: URL, payload: dict[str, Any]) -> DropReason | None:
        for num_failures in range(self._config.callback_max_retries + 1):
            if num_failures:
                await asyncio.sleep(backoff(num_failures, _LONGEST_JOB_DELAY))
            outcome = await self._transport.post(url, payload)
            if outcome != Outcome.FAILED:
                return None if outcome == Outcome.DELIVERED else DropReason.REJECTED
        return DropReason.RETRIES_EXHAUSTED

    def _settle(
        self, task: asyncio.Task[DropReason | None], url: URL, num_artifacts: int
    ) -> None:
        interruption = (
            DropReason.STOPPED if task in self.pending else DropReason.OVERFLOW
        )
        self._num_nonces -= self.pending.pop(task, 0)
        reason = interruption if task.cancelled() else task.result()
        if reason is None:
            self._metrics.delivered.inc(num_artifacts)
        else:
            self._metrics.dropped.labels(reason).inc(num_artifacts)
            self._metrics.callbacks_dropped.labels(reason).inc()
            logger.warning("PoC callback to %s dropped: %s", for_log(url), reason)


class RoundFeed:
    """A round's artifacts, posted at intervals and retried until just after its end."""

    def __init__(
        self,
        url: URL | None,
        header: dict[str, Any],
        config: PocConfig,
        transport: Transport,
        metrics: Metrics,
    ) -> None:
        self._url = url
        self._header = header
        self._config = config
        self._transport = transport
        self._metrics = metrics
        self._buffer: deque[Artifact] = deque()
        self._drops: Counter[str] = Counter()
        self._num_delivered = 0
        self._periodic = asyncio.create_task(self._post_at_intervals())
        self.task = asyncio.create_task(self._finish())
        """Ends once every artifact is accounted for."""
        self.task.add_done_callback(self._settle)

    def add(self, artifact: Artifact) -> None:
        if self._url is None:
            self._drop(DropReason.NO_URL, 1)
        else:
            self._buffer.append(artifact)
            self._trim()

    def close(self) -> None:
        """Return at once; `task` goes on trying for --poc-callback-timeout."""
        self._periodic.cancel()

    async def _post_at_intervals(self) -> None:
        interval = self._config.callback_interval
        num_failures = 0
        while True:
            await asyncio.sleep(
                backoff(num_failures, interval) if num_failures else interval
            )
            num_failures = 0 if await self._flush() else num_failures + 1

    async def _finish(self) -> None:
        await asyncio.wait([self._periodic])
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.callback_timeout) as limit:
                # If both timeouts expire together, aiohttp reports ours as its own, so
                # `limit` is checked too.
                while not (await self._flush() or limit.expired()):  # noqa: ASYNC110
                    await asyncio.sleep(backoff(1, _LONGEST_LAST_DELAY))

    async def _flush(self) -> bool:
        """Post what is buffered now. False if it is worth trying again."""
        for _ in range(0, len(self._buffer), MAX_ARTIFACTS_PER_POST):
            assert self._url is not None
            size = min(len(self._buffer), MAX_ARTIFACTS_PER_POST)
            batch = [self._buffer.popleft() for _ in range(size)]
            outcome = Outcome.FAILED
            try:
                payload = self._header | {"artifacts": batch}
                outcome = await self._transport.post(self._url, payload)
            finally:
                # A cancelled post is put back too. Sending it twice is safe, because
                # the receiver skips the nonces that it already has.
                if outcome == Outcome.FAILED:
                    self._buffer.extendleft(reversed(batch))
                    self._trim()
            if outcome == Outcome.FAILED:
                return False
            if outcome == Outcome.REJECTED:
                self._drop(DropReason.REJECTED, size)
            else:
                self._num_delivered += size
                self._metrics.delivered.inc(size)
        return True

    def _trim(self) -> None:
        while len(self._buffer) > self._config.callback_max_artifacts:
            self._buffer.popleft()
            self._drop(DropReason.OVERFLOW, 1)

    def _drop(self, reason: DropReason, count: int) -> None:
        self._drops[reason.value] += count
        self._metrics.dropped.labels(reason).inc(count)

    def _settle(self, _: asyncio.Task[None]) -> None:
        self._drop(DropReason.STOPPED, len(self._buffer))
        self._buffer.clear()
        logger.info(
            "PoC round's artifacts: %d delivered, dropped: %s",
            self._num_delivered,
            dict(+self._drops) or "none",
        )
