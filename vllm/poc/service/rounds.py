"""A round: mine this node's share of the nonces until it is stopped."""

import asyncio
import logging
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from vllm.logger import init_logger
from vllm.poc.agreement import MAX_NONCES
from vllm.poc.service.callbacks import RoundFeed
from vllm.poc.service.errors import ComputeError
from vllm.poc.service.manager import NonceManager
from vllm.poc.service.metrics import DropReason, Metrics
from vllm.poc.service.probes import FIRST_SAMPLE
from vllm.poc.service.schemas import RoundRequest
from vllm.poc.service.windows import Tally, Windows
from vllm.poc.service.workloads import Workload

logger = init_logger(__name__)

_CONFIG_FIELDS = {"node_count", "group_id", "n_groups"}
# A close always cuts off a step or so. More than this share of the work is a loss.
_USUAL_LOSS = 0.02
# Mining goes on from the close to the stop, and the receiver refuses what that gives.
_USUAL_LATE = 0.25


class Round:
    """Mines until `task` is cancelled, fails or runs out of nonces."""

    def __init__(
        self,
        body: RoundRequest,
        workload: Workload,
        manager: NonceManager,
        windows: Windows,
        metrics: Metrics,
        make_feed: Callable[[Tally, bool], RoundFeed],
    ) -> None:
        self._body, self._manager = body, manager
        self._windows, self._metrics = windows, metrics
        self.num_mined = 0
        self.workload = workload
        self._tokens_before = manager.num_round_tokens
        self._tally = windows.open(self._work)
        self.feed = make_feed(self._tally, workload.num_decode_steps > 0)
        self._kept: list[tuple[int, np.ndarray]] = []
        self._random = random.Random(workload.block_hash)
        given = body.nonces(), self._on_result, self._tally.window, body.batch_size
        self.task = asyncio.create_task(manager.run(workload, *given))
        self.task.add_done_callback(self._on_end)
        self.feed.task.add_done_callback(self._account)
        logger.info("PoC round started: %r", self.config())

    def config(self) -> dict[str, Any]:
        return (
            self._body.identifiers()
            | self._body.model_dump(include=_CONFIG_FIELDS)
            | self._body.params.shape()
        )

    def stats(self) -> dict[str, Any]:
        rate = self.num_mined / max(self._tally.elapsed, 1e-9)
        return {"total_processed": self.num_mined, "nonces_per_second": rate}

    def sample(self) -> dict[int, np.ndarray]:
        """Results drawn evenly from the whole round, and at most a tenth of it."""
        size = min(len(self._kept), max(FIRST_SAMPLE, self.num_mined // 10))
        return dict(self._random.sample(self._kept, size))

    def _on_result(self, nonce: int, result: np.ndarray) -> None:
        self.num_mined += 1
        # A reservoir sample. A result is copied, as it may be a view of a whole step's.
        if len(self._kept) < MAX_NONCES:
            self._kept.append((nonce, result.copy()))
        elif (place := self._random.randrange(self.num_mined)) < MAX_NONCES:
            self._kept[place] = nonce, result.copy()
        self.feed.add(self.workload.artifact(nonce, result))

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._tally.stop()
        self.feed.close()
        if not task.cancelled() and (error := task.exception()):
            traceback = None if isinstance(error, ComputeError) else error
            logger.error("PoC round failed: %s", error, exc_info=traceback)
        logger.info("PoC round ended with %d nonces", self.num_mined)

    def _work(self) -> float:
        """The nonces computed. Without the engine's statistics, only the whole ones."""
        num_tokens = self._manager.num_round_tokens - self._tokens_before
        length = self.workload.seq_len + self.workload.num_decode_steps
        return max(self.num_mined, num_tokens / length)

    def _account(self, _: asyncio.Task[None]) -> None:
        earned, drops = self._tally.earnings(), dict(+self.feed.drops)
        if earned.num_delivered and self.task.cancelled():
            self._windows.learn(earned.seconds)
        self._metrics.rounds.inc()
        for gauge, value in zip(self._metrics.last_round, earned, strict=True):
            gauge.labels(self.workload.scheme).set(value)
        has_lost = (
            earned.num_lost > _USUAL_LOSS * earned.num_delivered
            or drops.get(DropReason.STOPPED, 0) > _USUAL_LATE * earned.num_delivered
            or drops.keys() - {DropReason.STOPPED}
        )
        logger.log(
            logging.WARNING if has_lost else logging.INFO,
            "PoC round's window of %.1f s: %d artifacts delivered, %.2f of them early, "
            "and %.1f nonces' work lost. Dropped: %s",
            *earned,
            drops or "none",
        )
