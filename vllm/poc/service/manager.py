"""Run nonces as engine requests.

They bypass the API server's per-request state, so they leave no trace in chat's latency
metrics, admission limits or traces. Upstream's output processor therefore does not know
their ids, and a patch passes their outputs to `NonceManager.on_output`.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from vllm.config.poc import PocConfig
from vllm.fork.access import Access, State
from vllm.fork.conventions import conventions
from vllm.poc.service.decoding import Decoding
from vllm.poc.service.errors import ComputeError
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.workloads import Workload
from vllm.utils import random_uuid
from vllm.utils.math_utils import cdiv
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.nonce import Window
from vllm.v1.results import NonceResult

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.metrics.stats import SchedulerStats

_PAUSE_POLL_SECONDS = 0.2
# A job gives up on an engine that drops its nonces this often in a row, and is never
# found paused.
_MAX_UNEXPLAINED_DROPS = 8


class _DroppedError(ComputeError):
    """A pause aborts the nonces that it finds, and turns later ones away."""


@dataclass
class _InFlight:
    nonce: int
    inbox: asyncio.Queue[EngineCoreOutput | None]


class _Table:
    def __init__(self, nonces: Sequence[int], width: int) -> None:
        self._row_of = {nonce: row for row, nonce in enumerate(nonces)}
        self.rows = np.full((len(nonces), width), np.nan, np.float32)

    def put(self, nonce: int, result: np.ndarray) -> None:
        self.rows[self._row_of[nonce]] = result

    def missing(self) -> list[int]:
        is_missing = np.isnan(self.rows[:, 0])
        return [nonce for nonce, row in self._row_of.items() if is_missing[row]]


class NonceManager:
    def __init__(self, engine: "AsyncLLM", metrics: Metrics) -> None:
        self.decoding = Decoding(engine.vllm_config)
        self.graphs: dict[str, int] = {}
        """The tokens in PoC's largest CUDA graph of each kind."""
        self.beacons: list[str] = []
        self._engine = engine
        self._core: Any = engine.engine_core
        self._config = PocConfig.of(engine.vllm_config)
        self._metrics = metrics
        self._in_flight: dict[str, _InFlight] = {}
        self._prefix = f"poc-{random_uuid()}"
        self._serials = count()
        self.num_computed = self.num_non_finite = self.num_round_tokens = 0
        engine.output_processor.poc_listener = self
        # The handler ends when the engine dies or shuts down.
        assert engine.output_handler is not None
        self._handler = engine.output_handler
        self._handler.add_done_callback(self._on_engine_gone)

    async def ask_ranks(self, method: str) -> list[Any]:
        """Call a method of `PocWorker` on every rank of every replica."""
        replicas = await self._core.call_utility_all_async(
            "collective_rpc", "poc_rpc", None, (method,)
        )
        return [reply for ranks in replicas for reply in ranks]

    async def survey(self) -> None:
        surveys = await self.ask_ranks("survey")
        self.decoding.learn(surveys)
        self.graphs = surveys[0]["graphs"]
        self.beacons = [survey["beacon"] for survey in surveys]

    async def is_ready(self) -> bool:
        """Whether the engine is awake, not paused, and has whole weights."""
        return all(await self._core.call_utility_all_async("is_inference_ready"))

    async def _wait_out_pause(self) -> bool:
        """Returns whether there was one."""
        was_paused = False
        while True:
            self.check_engine()
            if State.STOPPING in Access.of(self._engine).states:
                raise ComputeError(State.STOPPING.value)
            if await self.is_ready():
                return was_paused
            was_paused = True
            await asyncio.sleep(_PAUSE_POLL_SECONDS)

    def check_engine(self) -> None:
        if self._engine.errored or self._handler.done():
            raise ComputeError("the engine has died or is shutting down; see the log")

    def on_output(self, output: EngineCoreOutput) -> None:
        if output.finished and (request := self._in_flight.get(output.request_id)):
            request.inbox.put_nowait(output)

    def on_stats(self, stats: "SchedulerStats | None") -> None:
        if stats is not None and stats.poc_counts:
            for name, increase in stats.poc_counts.items():
                self._metrics.scheduler[name].inc(increase)
            self.num_round_tokens += stats.poc_counts.get("round_tokens", 0)

    def _on_engine_gone(self, _: asyncio.Task) -> None:
        for inbox in {request.inbox for request in self._in_flight.values()}:
            inbox.put_nowait(None)

    def _num_in_flight(self, batch_size: int | None, workload: Workload) -> int:
        config = self._engine.vllm_config
        if not conventions().honours_batch_size:
            batch_size = 0
        elif batch_size is None:
            batch_size = self._config.batch_size
        num_slots = config.scheduler_config.max_num_seqs
        per_step = min(cdiv(self._config.step_tokens, workload.prompt_len), num_slots)
        # Keep enough nonces for every step in flight, for the next step, and for the
        # replies that are on their way back.
        useful = per_step * (config.max_concurrent_batches + 2)
        if workload.num_decode_steps:
            # Keep all that can run, at their mean length, and the first steps of the
            # next wave. This is an estimate: `engine/waves.py` sizes waves exactly.
            length = workload.seq_len + cdiv(workload.num_decode_steps, 2)
            room = config.cache_config.kv_cache_size_tokens
            batch = min(num_slots, room // length) if room else num_slots
            useful = batch + min(batch, useful)
        per_rank = max(1, min(batch_size or useful, useful))
        return per_rank * config.parallel_config.data_parallel_size

    async def run(
        self,
        workload: Workload,
        nonces: Iterable[int],
        on_result: Callable[[int, np.ndarray], None],
        window: Callable[[], Window],
        batch_size: int | None = None,
    ) -> None:
        """Call `on_result` with each finite result. Cancelling aborts the nonces."""

        def place(request: EngineCoreRequest, _: int) -> None:
            assert request.poc is not None
            request.poc = msgspec.structs.replace(request.poc, window=window())

        limit = self._num_in_flight(batch_size, workload)
        await self._run(workload, nonces, on_result, limit, None, place)

    async def compute(
        self,
        workload: Workload,
        nonces: Sequence[int],
        batch_size: int | None = None,
        may_submit: asyncio.Event | None = None,
        is_urgent: bool = False,
    ) -> np.ndarray:
        """A row for each nonce, of NaN where its result was not finite.

        The nonces that a pause drops are run again after it.
        """

        def place(request: EngineCoreRequest, _: int) -> None:
            assert request.poc is not None
            request.poc = msgspec.structs.replace(request.poc, is_urgent=is_urgent)

        table = _Table(nonces, workload.width)
        limit = self._num_in_flight(batch_size, workload)
        num_unexplained = 0
        while True:
            try:
                given = workload, table.missing(), table.put, limit, may_submit, place
                await self._run(*given)
                return table.rows
            except _DroppedError:
                was_paused = await self._wait_out_pause()
                num_unexplained = 0 if was_paused else num_unexplained + 1
                if num_unexplained == _MAX_UNEXPLAINED_DROPS:
                    raise

    async def probe(self, workload: Workload, nonces: Sequence[int]) -> np.ndarray:
        """Such rows from each replica, in which all the nonces start together."""

        async def on(replica: int) -> np.ndarray:
            def place(request: EngineCoreRequest, nonce: int) -> None:
                assert request.poc is not None
                request.data_parallel_rank = replica
                is_early = nonce != nonces[-1]
                request.poc = msgspec.structs.replace(request.poc, awaits_next=is_early)

            table = _Table(nonces, workload.width)
            await self._run(workload, nonces, table.put, len(nonces), None, place)
            return table.rows

        replicas = range(len(self._core.get_engine_ranks()))
        tasks = [asyncio.create_task(on(replica)) for replica in replicas]
        try:
            return np.stack(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _run(
        self,
        workload: Workload,
        nonces: Iterable[int],
        on_result: Callable[[int, np.ndarray], None],
        limit: int,
        may_submit: asyncio.Event | None,
        place: Callable[[EngineCoreRequest, int], None],
    ) -> None:
        remaining, stage_gates = iter(nonces), self.decoding.stage_gates
        inbox: asyncio.Queue[EngineCoreOutput | None] = asyncio.Queue()
        ours: set[str] = set()
        try:
            while True:
                if may_submit is not None:
                    await may_submit.wait()
                for nonce in islice(remaining, limit - len(ours)):
                    self.check_engine()
                    request_id = f"{self._prefix}-{next(self._serials)}"
                    ours.add(request_id)
                    self._in_flight[request_id] = _InFlight(nonce, inbox)
                    request = workload.request(request_id, nonce, stage_gates)
                    place(request, nonce)
                    await self._core.add_request_async(request)
                if not ours:
                    return
                if (output := await inbox.get()) is None:
                    self.check_engine()
                    continue
                ours.remove(output.request_id)
                ended = self._in_flight.pop(output.request_id)
                result = self._result(workload, ended, output)
                if is_finite := np.isfinite(result).all():
                    on_result(ended.nonce, result)
                if not workload.way.is_probe:
                    self.num_computed += 1
                    self.num_non_finite += not is_finite
                    self._metrics.nonces.inc()
                    self._metrics.non_finite.inc(not is_finite)
        finally:
            for request_id in ours:
                del self._in_flight[request_id]
            if not self._handler.done():
                await self._core.abort_requests_async(list(ours))

    def _result(
        self, workload: Workload, ended: _InFlight, output: EngineCoreOutput
    ) -> np.ndarray:
        if isinstance(output.result, NonceResult):
            return workload.row(output.result)
        cause = output.error.message if output.error else str(output.finish_reason)
        if output.finish_reason is FinishReason.LENGTH:
            cause = "a rank ran it as chat: every node needs --enable-poc"
        is_turned_away = output.error is not None and output.error.retryable
        is_dropped = is_turned_away or output.finish_reason is FinishReason.ABORT
        raise (_DroppedError if is_dropped else ComputeError)(
            f"the engine did not compute nonce {ended.nonce}: {cause}"
        )
