"""A round: mine this node's share of the nonces until it is stopped."""

import asyncio
import time
from typing import Any

import numpy as np

from vllm.logger import init_logger
from vllm.poc.service.callbacks import RoundFeed
from vllm.poc.service.challenges import Challenge
from vllm.poc.service.errors import ComputeError
from vllm.poc.service.manager import NonceManager
from vllm.poc.service.schemas import RoundRequest

logger = init_logger(__name__)

_CONFIG_FIELDS = {"node_count", "group_id", "n_groups"}


class Round:
    """Mines until `task` is cancelled, fails or runs out of nonces."""

    def __init__(
        self, body: RoundRequest, manager: NonceManager, feed: RoundFeed
    ) -> None:
        self._body = body
        self._feed = feed
        self._start = time.monotonic()
        self.num_mined = 0
        self._challenge = Challenge.of(body)
        self.task = asyncio.create_task(
            manager.run(
                self._challenge, body.nonces(), self._on_result, body.batch_size
            )
        )
        self.task.add_done_callback(self._on_end)
        logger.info("PoC round started: %r", self.config())

    def config(self) -> dict[str, Any]:
        return (
            self._body.identifiers()
            | self._body.model_dump(include=_CONFIG_FIELDS)
            | self._body.params.shape()
        )

    def stats(self) -> dict[str, Any]:
        rate = self.num_mined / max(time.monotonic() - self._start, 1e-9)
        return {"total_processed": self.num_mined, "nonces_per_second": rate}

    def _on_result(self, nonce: int, result: np.ndarray) -> None:
        self.num_mined += 1
        self._feed.add(self._challenge.artifact(nonce, result))

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._feed.close()
        if not task.cancelled() and (error := task.exception()):
            traceback = None if isinstance(error, ComputeError) else error
            logger.error("PoC round failed: %s", error, exc_info=traceback)
        logger.info("PoC round ended with %d nonces", self.num_mined)
