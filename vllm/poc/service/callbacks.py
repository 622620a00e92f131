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
from vllm.poc.service.windows import Tally

logger = init_logger(__name__)

MAX_ARTIFACTS_PER_POST = 10_000
_LONGEST_JOB_DELAY = 30.0
# A window may close at any moment, so a round's tries back off no further than this.
_LONGEST_ROUND_DELAY = 0.5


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
    """A round's artifacts, posted when ready and retried until just after its end.

    One post is in flight, and the next takes all that has gathered meanwhile.
    """

    def __init__(
        self,
        url: URL | None,
        header: dict[str, Any],
        config: PocConfig,
        transport: Transport,
        metrics: Metrics,
        tally: Tally,
        has_waves: bool,
    ) -> None:
        self._url = url
        self._header = header
        self._config = config
        self._transport = transport
        self._metrics = metrics
        self._tally, self._has_waves = tally, has_waves
        self._buffer: deque[Artifact] = deque()
        self._has_news = asyncio.Event()
        self._last_accepted: Artifact | None = None
        self.drops: Counter[str] = Counter()
        self._periodic = asyncio.create_task(self._post_when_ready())
        self.task = asyncio.create_task(self._finish())
        """Ends once every artifact is accounted for."""
        self.task.add_done_callback(self._settle)

    def add(self, artifact: Artifact) -> None:
        if self._url is None:
            self._drop(DropReason.NO_URL, 1)
        else:
            self._buffer.append(artifact)
            self._trim()
            self._has_news.set()

    def close(self) -> None:
        """Return at once; `task` goes on trying for --poc-callback-timeout."""
        self._periodic.cancel()

    async def _post_when_ready(self) -> None:
        interval = self._config.callback_interval
        num_failures, delay = 0, interval
        while True:
            await asyncio.sleep(delay)
            while not self._buffer and not self._should_knock():
                self._has_news.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._tally.resolution):
                        await self._has_news.wait()
            start = self._tally.elapsed
            if not self._buffer:
                await self._knock()
            elif not await self._flush():
                num_failures += 1
                delay = backoff(num_failures, max(interval, _LONGEST_ROUND_DELAY))
                continue
            num_failures, delay = 0, start + interval - self._tally.elapsed

    def _should_knock(self) -> bool:
        is_possible = self._has_waves and self._last_accepted is not None
        return is_possible and self._tally.is_close_unseen

    async def _knock(self) -> None:
        """Send an artifact again, to learn whether the window is still open.

        Between waves there is nothing new to send. The receiver skips what it has.
        """
        assert self._last_accepted is not None
        await self._post([self._last_accepted], is_new=False)

    async def _post(self, batch: list[Artifact], is_new: bool = True) -> Outcome:
        assert self._url is not None
        sent = self._tally.send()
        payload = self._header | {"artifacts": batch}
        outcome = await self._transport.post(self._url, payload)
        if outcome == Outcome.DELIVERED:
            self._last_accepted = batch[-1]
            self._tally.accepted(sent, len(batch) * is_new)
            self._metrics.delivered.inc(len(batch) * is_new)
        else:
            self._tally.refused()
        return outcome

    async def _finish(self) -> None:
        await asyncio.wait([self._periodic])
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.callback_timeout) as limit:
                # If both timeouts expire together, aiohttp reports ours as its own, so
                # `limit` is checked too.
                while not (await self._flush() or limit.expired()):  # noqa: ASYNC110
                    await asyncio.sleep(backoff(1, _LONGEST_ROUND_DELAY))

    async def _flush(self) -> bool:
        """Post what is buffered now. False if it is worth trying again."""
        for _ in range(0, len(self._buffer), MAX_ARTIFACTS_PER_POST):
            size = min(len(self._buffer), MAX_ARTIFACTS_PER_POST)
            batch = [self._buffer.popleft() for _ in range(size)]
            outcome = Outcome.FAILED
            try:
                outcome = await self._post(batch)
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
        return True

    def _trim(self) -> None:
        while len(self._buffer) > self._config.callback_max_artifacts:
            self._buffer.popleft()
            self._drop(DropReason.OVERFLOW, 1)

    def _drop(self, reason: DropReason, count: int) -> None:
        self.drops[reason.value] += count
        self._metrics.dropped.labels(reason).inc(count)

    def _settle(self, _: asyncio.Task[None]) -> None:
        self._drop(DropReason.STOPPED, len(self._buffer))
        self._buffer.clear()
