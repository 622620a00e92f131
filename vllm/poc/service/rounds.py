"""A round: mine this node's share of the nonces until it is stopped."""

import asyncio
import random
import time
from typing import Any

import numpy as np

from vllm.logger import init_logger
from vllm.poc.agreement import MAX_NONCES
from vllm.poc.service.callbacks import RoundFeed
from vllm.poc.service.challenges import Challenge
from vllm.poc.service.errors import ComputeError
from vllm.poc.service.manager import NonceManager
from vllm.poc.service.probes import FIRST_SAMPLE
from vllm.poc.service.schemas import RoundRequest

logger = init_logger(__name__)

_CONFIG_FIELDS = {"node_count", "group_id", "n_groups"}


class Round:
    """Mines until `task` is cancelled, fails or runs out of nonces."""

    def __init__(
        self,
        body: RoundRequest,
        challenge: Challenge,
        manager: NonceManager,
        feed: RoundFeed,
    ) -> None:
        self._body = body
        self._feed = feed
        self._start = time.monotonic()
        self.num_mined = 0
        self.challenge = challenge
        self._kept: list[tuple[int, np.ndarray]] = []
        self._random = random.Random(challenge.block_hash)
        self.task = asyncio.create_task(
            manager.run(self.challenge, body.nonces(), self._on_result, body.batch_size)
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
        self._feed.add(self.challenge.artifact(nonce, result))

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._feed.close()
        if not task.cancelled() and (error := task.exception()):
            traceback = None if isinstance(error, ComputeError) else error
            logger.error("PoC round failed: %s", error, exc_info=traceback)
        logger.info("PoC round ended with %d nonces", self.num_mined)
