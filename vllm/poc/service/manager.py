"""Run nonces as engine requests.

They bypass the API server's per-request state, so they leave no trace in chat's latency
metrics, admission limits or traces. Upstream's output processor therefore does not know
their ids, and a patch passes their outputs to `NonceManager.on_output`.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count, islice
from typing import TYPE_CHECKING

import numpy as np

from vllm.config.poc import PocConfig
from vllm.fork.registry import under_profile
from vllm.poc.service.challenges import Challenge
from vllm.poc.service.decoding import Decoding
from vllm.poc.service.errors import ComputeError
from vllm.poc.service.metrics import Metrics
from vllm.utils import random_uuid
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.engine import EngineCoreOutput

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.metrics.stats import SchedulerStats


@dataclass
class _InFlight:
    nonce: int
    inbox: asyncio.Queue[EngineCoreOutput | None]


class NonceManager:
    def __init__(self, engine: "AsyncLLM", metrics: Metrics) -> None:
        self.decoding = Decoding(engine.vllm_config)
        self._engine = engine
        self._config = PocConfig.of(engine.vllm_config)
        self._metrics = metrics
        self._in_flight: dict[str, _InFlight] = {}
        self._prefix = f"poc-{random_uuid()}"
        self._serials = count()
        self.num_computed = 0
        engine.output_processor.poc_listener = self
        # The handler ends when the engine dies or shuts down.
        assert engine.output_handler is not None
        self._handler = engine.output_handler
        self._handler.add_done_callback(self._on_engine_gone)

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

    def _on_engine_gone(self, _: asyncio.Task) -> None:
        for inbox in {request.inbox for request in self._in_flight.values()}:
            inbox.put_nowait(None)

    def _num_in_flight(self, batch_size: int | None, challenge: Challenge) -> int:
        config = self._engine.vllm_config
        if under_profile():
            # The network's `batch_size` would fill only one step, so it is ignored.
            batch_size = 0
        elif batch_size is None:
            batch_size = self._config.batch_size
        num_slots = config.scheduler_config.max_num_seqs
        per_step = min(cdiv(self._config.step_tokens, challenge.prompt_len), num_slots)
        # Keep enough nonces for every step in flight, for the next step, and for the
        # replies that are on their way back.
        useful = per_step * (config.max_concurrent_batches + 2)
        if challenge.num_decode_steps:
            # Keep a whole wave of the decode scheme, and the first steps of the next.
            # This is an estimate: `engine/waves.py` sizes a wave exactly.
            block_size = config.cache_config.block_size
            length = round_up(
                challenge.seq_len + challenge.num_decode_steps, block_size
            )
            room = config.cache_config.kv_cache_size_tokens
            wave = min(num_slots, room // length) if room else num_slots
            useful = wave + min(wave, useful)
        per_rank = max(1, min(batch_size or useful, useful))
        return per_rank * config.parallel_config.data_parallel_size

    async def run(
        self,
        challenge: Challenge,
        nonces: Iterable[int],
        on_result: Callable[[int, np.ndarray], None],
        batch_size: int | None = None,
        may_submit: asyncio.Event | None = None,
    ) -> None:
        """Call `on_result` with each finite result. Cancelling aborts the nonces."""
        remaining = iter(nonces)
        limit = self._num_in_flight(batch_size, challenge)
        inbox: asyncio.Queue[EngineCoreOutput | None] = asyncio.Queue()
        ours: set[str] = set()
        core = self._engine.engine_core
        try:
            while True:
                if may_submit is not None:
                    await may_submit.wait()
                for nonce in islice(remaining, limit - len(ours)):
                    self.check_engine()
                    request_id = f"{self._prefix}-{next(self._serials)}"
                    ours.add(request_id)
                    self._in_flight[request_id] = _InFlight(nonce, inbox)
                    await core.add_request_async(
                        challenge.request(request_id, nonce, self.decoding.stage_gates)
                    )
                if not ours:
                    return
                if (output := await inbox.get()) is None:
                    self.check_engine()
                else:
                    ours.remove(output.request_id)
                    ended = self._in_flight.pop(output.request_id)
                    result = self._result(challenge, ended, output)
                    if np.isfinite(result).all():
                        on_result(ended.nonce, result)
                    else:
                        self._metrics.non_finite.inc()
        finally:
            for request_id in ours:
                del self._in_flight[request_id]
            if not self._handler.done():
                await core.abort_requests_async(list(ours))

    def _result(
        self, challenge: Challenge, ended: _InFlight, output: EngineCoreOutput
    ) -> np.ndarray:
        whole = len(output.new_token_ids) == challenge.num_decode_steps + 1
        if output.new_logprobs is None or not whole:
            cause = output.error.message if output.error else output.finish_reason
            raise ComputeError(
                f"the engine did not compute nonce {ended.nonce}: {cause}"
            )
        [logprobs] = output.new_logprobs.logprobs
        # A rank without PoC runs the placeholders as chat, and returns one logprob.
        if len(logprobs) < challenge.width:
            raise ComputeError(
                "a rank ran a nonce as chat: every node needs --enable-poc"
            )
        self.num_computed += 1
        self._metrics.nonces.inc()
        return challenge.result(output.new_token_ids, logprobs)
