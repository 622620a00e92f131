"""Run the self-check while the server is in service, whenever PoC has nothing to do.

A round, a job or a weight switch ends a check at once, and it starts again after them.
The scheduler makes its nonces yield to chat.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import numpy as np

from vllm.fork.access import Access, State
from vllm.logger import init_logger
from vllm.poc.service.errors import ComputeError
from vllm.poc.service.paths import Paths
from vllm.poc.service.selfcheck import SelfCheck
from vllm.poc.service.workloads import Scheme, Workload
from vllm.v1.nonce import Path

logger = init_logger(__name__)

_RETRY_SECONDS = 10


class Watch:
    def __init__(
        self,
        check: SelfCheck,
        paths: Paths,
        access: Access,
        is_ready: Callable[[], Awaitable[bool]],
    ) -> None:
        self._check, self._paths = check, paths
        self._access, self._is_ready = access, is_ready
        self._rounds: dict[Scheme, tuple[Workload, Mapping[int, np.ndarray]]] = {}
        self._doubts: dict[Scheme, Path] = {}
        """For each scheme whose paths are to be tried again, the first to try."""
        self._has_work = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def add_round(self, workload: Workload, sample: Mapping[int, np.ndarray]) -> None:
        if sample:
            self._rounds[workload.scheme] = workload, sample
            self._has_work.set()

    def doubt(self, scheme: Scheme) -> None:
        """Work on the scheme's path has given cause to try that path again."""
        if path := self._paths.current.get(scheme):
            self._doubts.setdefault(scheme, path)
            self._has_work.set()

    def _is_busy(self) -> bool:
        """Every state stands for other work, or for weights not the checkpoint's."""
        return bool(self._access.states)

    async def _run(self) -> None:
        while State.STOPPING not in self._access.states:
            await self._has_work.wait()
            await self._access.wait_for(lambda: not self._is_busy())
            work = asyncio.create_task(self._work())
            interruption = asyncio.create_task(self._access.wait_for(self._is_busy))
            try:
                await asyncio.wait([work, interruption], return_when="FIRST_COMPLETED")
            finally:
                work.cancel()
                interruption.cancel()
                await asyncio.wait([work])
            if not work.cancelled() and (error := work.exception()):
                traceback = None if isinstance(error, ComputeError) else error
                logger.info("PoC's self-check waits: %s", error, exc_info=traceback)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _work(self) -> None:
        while not await self._is_ready():  # noqa: ASYNC110
            await asyncio.sleep(_RETRY_SECONDS)
        # An entry stays until its check has ended, and a newer one may replace it.
        for scheme, latest in list(self._rounds.items()):
            if path := await self._check.after_round(*latest):
                self._doubts[scheme] = path
            if self._rounds[scheme] is latest:
                del self._rounds[scheme]
        if doubts := dict(self._doubts):
            await self._check.settle(doubts)
            for scheme in doubts:
                del self._doubts[scheme]
        if not (self._rounds or self._doubts):
            self._has_work.clear()
