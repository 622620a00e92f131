"""The queue of jobs, each of which is one `/generate` call.

Queued jobs run in order, and give way to a round. A job whose caller waits for the
reply (`wait: true`) runs at once.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import orjson
from cachetools import TTLCache

from vllm.config.poc import PocConfig
from vllm.fork.access import State
from vllm.fork.conventions import conventions
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.poc.service.callbacks import JobCallbacks
from vllm.poc.service.errors import ComputeError, PocError
from vllm.poc.service.jobs import Job
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.urls import endpoint
from vllm.poc.service.votes import Votes
from vllm.poc.service.weights import ServedWeights
from vllm.version import __version__

logger = init_logger(__name__)

MAX_RUNNING_WAITED_JOBS = 16
_BYTES_PER_STORED_KEY = 400

Result = dict[str, Any]


def _reply(status: str, request_id: str, **fields: Any) -> bytes:
    return orjson.dumps({"status": status, "request_id": request_id, **fields})


def _about_server() -> dict[str, str]:
    """What the network's release adds to a result, to tell hosts' set-ups apart."""
    gpu = current_platform.get_device_name()
    return {"server_gpu": gpu, "server_engine": f"vllm {__version__}"}


def _stored_size(reply: bytes) -> int:
    return len(reply) + _BYTES_PER_STORED_KEY


class GenerateQueue:
    def __init__(
        self,
        config: PocConfig,
        run_job: Callable[[Job, asyncio.Event | None], Awaitable[Result]],
        callbacks: JobCallbacks,
        metrics: Metrics,
        no_round: asyncio.Event,
        weights: ServedWeights,
    ) -> None:
        self._config = config
        self._run_job = run_job
        self._callbacks = callbacks
        self._metrics = metrics
        self._votes = Votes(metrics.registry)
        self._no_round = no_round
        self._weights = weights
        self._about = _about_server() if conventions().describes_server else {}
        self._turn = asyncio.Lock()  # First come, first served.
        self._waited_turns = asyncio.Semaphore(MAX_RUNNING_WAITED_JOBS)
        self._num_nonces = 0
        self._statuses: dict[str, str] = {}
        self._results: TTLCache = TTLCache(
            config.max_result_bytes, config.result_ttl, getsizeof=_stored_size
        )
        self.tasks: dict[str, asyncio.Task[Result]] = {}

    def enqueue(self, job: Job) -> None:
        task = self._start(job, self._turn, self._no_round)
        task.add_done_callback(partial(self._publish, job))

    async def run_now(self, job: Job) -> bytes:
        """The job's reply. Cancelling the caller cancels the job."""
        task = self._start(job, self._waited_turns, None)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
        if task.cancelled():
            raise PocError(HTTPStatus.CONFLICT, "the job was cancelled by /stop")
        return _reply("completed", job.request_id, **task.result(), **self._about)

    def poll(self, request_id: str) -> bytes:
        if status := self._statuses.get(request_id):
            return _reply(status, request_id)
        if reply := self._results.get(request_id):
            return reply
        raise PocError(HTTPStatus.NOT_FOUND, "request_id is unknown or has expired")

    def cancel_all(self) -> None:
        for request_id, task in self.tasks.items():
            if task.cancel():
                self._statuses[request_id] = "cancelled"

    def expire(self) -> None:
        self._results.expire()

    def _start(
        self,
        job: Job,
        turn: asyncio.Lock | asyncio.Semaphore,
        may_submit: asyncio.Event | None,
    ) -> asyncio.Task[Result]:
        if job.received is not None:
            self._weights.require_checkpoint("a validation")
        if self._num_nonces + len(job.nonces) > self._config.max_queued_nonces:
            raise PocError(
                HTTPStatus.TOO_MANY_REQUESTS,
                f"nonces: {self._num_nonces} are queued and {len(job.nonces)} more "
                f"would pass the limit of {self._config.max_queued_nonces}",
            )

        async def run() -> Result:
            async with turn:
                if may_submit is not None:
                    await may_submit.wait()
                label = await self._weights.settle()
                self._statuses[job.request_id] = "running"
                return await self._run_job(job, may_submit) | label

        def release(_: asyncio.Task[Result]) -> None:
            del self.tasks[job.request_id], self._statuses[job.request_id]
            self._count(-len(job.nonces))

        task = self.tasks[job.request_id] = asyncio.create_task(run())
        self._statuses[job.request_id] = "queued"
        self._count(len(job.nonces))
        task.add_done_callback(release)
        task.add_done_callback(partial(self._votes.record, job))
        return task

    def _count(self, num_nonces: int) -> None:
        self._num_nonces += num_nonces
        self._metrics.queued_nonces.set(self._num_nonces)
        self._weights.access.set(State.JOBS, bool(self.tasks))

    def _publish(self, job: Job, task: asyncio.Task[Result]) -> None:
        if task.cancelled():
            reply = _reply("cancelled", job.request_id)
        elif error := task.exception():
            # Send no callback: the receiver counts an empty result against the prover.
            traceback = None if isinstance(error, ComputeError) else error
            is_stopping = State.STOPPING in self._weights.access.states
            (logger.info if is_stopping else logger.error)(
                "PoC job %s failed: %s", job.request_id, error, exc_info=traceback
            )
            reply = _reply("failed", job.request_id, error=str(error) or repr(error))
        else:
            reply = _reply("completed", job.request_id, **task.result(), **self._about)
            if job.url is not None:
                url = endpoint(
                    job.url, "generated" if job.received is None else "validated"
                )
                payload = (
                    job.identifiers | {"request_id": job.request_id} | task.result()
                )
                self._callbacks.send(url, payload, len(job.nonces))
        if _stored_size(reply) > self._results.maxsize:
            cause = "the result is larger than --poc-max-result-bytes"
            reply = _reply("failed", job.request_id, error=cause)
        self._results[job.request_id] = reply
