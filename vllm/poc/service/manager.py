"""Run nonces as engine requests.

They bypass the API server's per-request state, so they leave no trace in chat's latency
metrics, admission limits or traces. Their outputs reach us as ones that nobody claims.
"""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count, islice
from typing import TYPE_CHECKING

import numpy as np

from vllm.config.poc import PocConfig
from vllm.poc import seeds
from vllm.poc.service.errors import ComputeError
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.schemas import WorkRequest
from vllm.sampling_params import SamplingParams
from vllm.utils import random_uuid
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.nonce import NonceParams

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.metrics.stats import SchedulerStats

PLACEHOLDER_TOKEN = 0


@dataclass(frozen=True)
class Challenge:
    """Everything but the nonce that decides a vector."""

    block_hash: str
    public_key: str
    seq_len: int
    k_dim: int
    stronger_rng: bool = False

    @classmethod
    def of(cls, body: WorkRequest) -> "Challenge":
        shape = body.params.seq_len, body.params.k_dim
        return cls(body.block_hash, body.public_key, *shape, body.poc_stronger_rng)

    def request(self, request_id: str, nonce: int) -> EngineCoreRequest:
        identity = self.block_hash, self.public_key, nonce
        return EngineCoreRequest(
            request_id=request_id,
            prompt_token_ids=[PLACEHOLDER_TOKEN] * self.seq_len,
            mm_features=None,
            # Asking for logprobs opens the channel that the vector returns by.
            sampling_params=SamplingParams(
                max_tokens=1, temperature=0, logprobs=0, skip_reading_prefix_cache=True
            ),
            pooling_params=None,
            arrival_time=time.time(),
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
            poc=NonceParams(
                block_hash=self.block_hash,
                seq_len=self.seq_len,
                input_seeds=seeds.input_seeds(*identity, self.stronger_rng),
                token_seed=seeds.token_seed(*identity),
                pick_seed=seeds.pick_seed(*identity, self.k_dim),
                rotation_seeds=seeds.rotation_seeds(*identity, self.k_dim),
            ),
        )


class NonceManager:
    def __init__(self, engine: "AsyncLLM", metrics: Metrics) -> None:
        self._engine = engine
        self._config = PocConfig.of(engine.vllm_config)
        self._metrics = metrics
        self._inboxes: dict[str, asyncio.Queue[EngineCoreOutput | None]] = {}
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
        if inbox := self._inboxes.get(output.request_id):
            inbox.put_nowait(output)

    def on_stats(self, stats: "SchedulerStats | None") -> None:
        if stats is not None and stats.poc_counts:
            for name, increase in stats.poc_counts.items():
                self._metrics.scheduler[name].inc(increase)

    def _on_engine_gone(self, _: asyncio.Task) -> None:
        for inbox in set(self._inboxes.values()):
            inbox.put_nowait(None)

    def _num_in_flight(self, batch_size: int | None, seq_len: int) -> int:
        config = self._engine.vllm_config
        if batch_size is None:
            batch_size = self._config.batch_size
        per_step = min(
            -(-self._config.step_tokens // seq_len),
            config.scheduler_config.max_num_seqs,
        )
        # Enough for every step in flight, the next one, and the replies on their way.
        useful = per_step * (config.max_concurrent_batches + 2)
        return (
            min(batch_size or useful, useful)
            * config.parallel_config.data_parallel_size
        )

    async def run(
        self,
        challenge: Challenge,
        nonces: Iterable[int],
        on_vector: Callable[[int, np.ndarray], None],
        batch_size: int | None = None,
        may_submit: asyncio.Event | None = None,
    ) -> None:
        """Call `on_vector` with each finite vector. Cancelling frees the engine."""
        remaining = iter(nonces)
        limit = self._num_in_flight(batch_size, challenge.seq_len)
        inbox: asyncio.Queue[EngineCoreOutput | None] = asyncio.Queue()
        in_flight: dict[str, int] = {}
        core = self._engine.engine_core
        try:
            while True:
                if may_submit is not None:
                    await may_submit.wait()
                for nonce in islice(remaining, limit - len(in_flight)):
                    self.check_engine()
                    request_id = f"{self._prefix}-{next(self._serials)}"
                    in_flight[request_id] = nonce
                    self._inboxes[request_id] = inbox
                    await core.add_request_async(challenge.request(request_id, nonce))
                if not in_flight:
                    return
                if (output := await inbox.get()) is None:
                    self.check_engine()
                else:
                    del self._inboxes[output.request_id]
                    nonce = in_flight.pop(output.request_id)
                    vector = self._vector(nonce, output, challenge.k_dim)
                    if np.isfinite(vector).all():
                        on_vector(nonce, vector)
                    else:
                        self._metrics.non_finite.inc()
        finally:
            for request_id in in_flight:
                del self._inboxes[request_id]
            if not self._handler.done():
                await core.abort_requests_async(list(in_flight))

    def _vector(self, nonce: int, output: EngineCoreOutput, k_dim: int) -> np.ndarray:
        if output.new_logprobs is None:
            cause = output.error.message if output.error else output.finish_reason
            raise ComputeError(f"the engine did not compute nonce {nonce}: {cause}")
        [vector] = output.new_logprobs.logprobs
        # A rank without PoC runs the placeholders as chat, and returns one logprob.
        if len(vector) != k_dim:
            raise ComputeError(
                "a rank ran a nonce as chat: every node needs --enable-poc"
            )
        self.num_computed += 1
        self._metrics.nonces.inc()
        return vector
