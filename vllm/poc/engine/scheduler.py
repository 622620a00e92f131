"""A step is all chat or all PoC.

Upstream's `schedule` runs once per step and is shown one kind of request, so its
admission, chunking and choice of victims stay stock. Between steps there is one
`running` list, and waiting nonces are kept apart from waiting chat.
"""

import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from vllm.config.poc import PocConfig
from vllm.logger import init_logger
from vllm.poc.engine.policy import Demand, StepPolicy
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.nonce import NonceParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

logger = init_logger(__name__)


def _nonce(request: Request) -> NonceParams:
    assert request.poc is not None
    return request.poc


class PocScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._waiting_nonces: OrderedDict[str, Request] = OrderedDict()
        self._in_step = False
        super().__init__(*args, **kwargs)
        config = PocConfig.of(self.vllm_config)
        self._step_tokens = config.step_tokens
        self._step_policy = StepPolicy(config.guaranteed_share)
        # Launch times of unfinished steps, and whether both kinds wanted each.
        self._launches: deque[tuple[float, bool]] = deque()
        self._last_finish = 0.0
        self._poc_had_engine = False
        self._num_nonces = 0
        self._counts: Counter[str] = Counter()
        logger.info(
            "%s: PoC steps of %d tokens", type(self).__name__, self._step_tokens
        )

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        demand = self._demand()
        if not demand.poc:
            self._step_policy.forgive()
        poc = self._step_policy.poc_goes(demand)
        view = self._poc_view() if poc else self._chat_view()
        with view:
            output = super().schedule(throttle_prefills and not poc)
        if poc:
            scheduled = output.num_scheduled_tokens
            output.poc = {req_id: _nonce(self.requests[req_id]) for req_id in scheduled}
            for req_id in scheduled:
                self._waiting_nonces.pop(req_id, None)

        empty = not output.total_num_scheduled_tokens
        self._step_policy.launched(demand, poc, empty)
        if not empty:
            if poc:
                self._counts["steps"] += 1
                self._counts["steps_overlapped"] += bool(self._launches)
            elif self._poc_had_engine and demand.poc:
                self._counts["yields"] += 1
            self._launches.append((time.monotonic(), demand.contested))
            self._poc_had_engine = poc
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if scheduler_output.total_num_scheduled_tokens:
            launch, contested = self._launches.popleft()
            now = time.monotonic()
            if contested:
                # Steps overlap under async scheduling; count each moment once.
                seconds = now - max(launch, self._last_finish)
                self._step_policy.charge(bool(scheduler_output.poc), seconds)
            self._last_finish = now
        return super().update_from_output(scheduler_output, model_runner_output)

    def _demand(self) -> Demand:
        if not self._num_nonces:
            return Demand(chat=True, poc=False)
        chat = [request for request in self.running if request.poc is None]
        _, num_waiting = super().get_request_counts()
        return Demand(
            chat=bool(chat) or num_waiting > self.num_waiting_for_streaming_input,
            poc=len(chat) < len(self.running)
            or self._pause_state == PauseState.UNPAUSED,
            chat_in_flight=any(request.num_in_flight_tokens for request in chat),
        )

    @contextmanager
    def _showing(
        self, running: list[Request], num_slots: int, **fields: Any
    ) -> Iterator[None]:
        """Let upstream see only `running`, `num_slots` and `fields` for one step."""
        shown = set(running)
        hidden = [request for request in self.running if request not in shown]
        fields["max_num_active_reqs"] = min(
            num_slots, self.max_num_active_reqs - len(hidden)
        )
        fields["_in_step"] = True
        saved = {name: getattr(self, name) for name in fields}
        vars(self).update(fields, running=running)
        try:
            yield
        finally:
            vars(self).update(saved, running=hidden + self.running)

    @contextmanager
    def _chat_view(self) -> Iterator[None]:
        if not self._num_nonces:
            yield
            return
        chat = [request for request in self.running if request.poc is None]
        num_slots = self.max_num_active_reqs
        if self._step_policy.share and num_slots > 1:
            num_slots -= 1  # A guarantee of time is empty without a slot.
        if self._step_policy.poc_is_starved:
            num_slots = 0
        self._make_room_for_chat(chat, num_slots)
        with self._showing(chat, num_slots):
            yield

    def _make_room_for_chat(self, chat: list[Request], num_slots: int) -> None:
        """Preempt nonces until chat fits: upstream never preempts to admit."""
        nonces = [request for request in self.running if request.poc is not None]
        if self._step_policy.share:
            del nonces[:1]  # Were it preempted at every turn, it would never finish.
        if not nonces:
            return
        queues = chain(self.kv_holding_waiting, self.async_kv_waiting, self.waiting)
        ready = (r for r in queues if not self._is_blocked_waiting_status(r.status))
        entering = list(islice(ready, max(0, num_slots - len(chat))))
        # Each request may also cross into a new block in every cache group.
        spare = len(self.kv_cache_config.kv_cache_groups)
        num_blocks = self.kv_cache_manager.watermark_blocks + sum(
            self._request_remaining_blocks(request) + spare
            for request in chat + entering
        )
        num_others = len(entering) + self.num_waiting_for_streaming_input
        while nonces and (
            len(self.running) + num_others > self.max_num_active_reqs
            or self.kv_cache_manager.block_pool.get_num_free_blocks() < num_blocks
        ):
            victim = nonces.pop()
            self.running.remove(victim)
            self._preempt_request(victim, time.monotonic())

    @contextmanager
    def _poc_view(self) -> Iterator[None]:
        running = [request for request in self.running if request.poc is not None]
        # The oldest nonce with work left decides which block this step serves.
        unfinished = (
            r for r in running if r.num_computed_tokens < _nonce(r).num_positions
        )
        leader = next(chain(unfinished, self._waiting_nonces.values(), running))
        key = _nonce(leader).step_key
        waiting = (
            r for r in self._waiting_nonces.values() if _nonce(r).step_key == key
        )
        # Let the running ones end, or a round would keep other work out for ever.
        oldest = next(iter(self._waiting_nonces.values()), leader)
        num_entering = self.max_num_active_reqs if _nonce(oldest).step_key == key else 0
        entering = list(islice(waiting, num_entering))
        num_tokens = self._step_tokens
        if not self.scheduler_config.enable_chunked_prefill:
            num_tokens = max(
                num_tokens, len(running) + entering[0].num_tokens if entering else 0
            )
            num_tokens = min(num_tokens, self.max_num_scheduled_tokens)
        with self._showing(
            [request for request in running if _nonce(request).step_key == key],
            self.max_num_active_reqs,
            waiting=FCFSRequestQueue(entering),
            kv_holding_waiting=FCFSRequestQueue(),
            async_kv_waiting=FCFSRequestQueue(),
            max_num_scheduled_tokens=num_tokens,
            cache_aware_window=0,
            # Nonces have no use for drafts.
            num_spec_tokens=0,
            dynamic_sd_lookup=None,
        ):
            yield

    def _enqueue_waiting_request(self, request: Request) -> None:
        if request.poc is None:
            super()._enqueue_waiting_request(request)
        else:
            self._waiting_nonces[request.request_id] = request
            self._num_nonces += 1

    def _preempt_request(
        self, request: Request, timestamp: float, drop_stale_output: bool = False
    ) -> None:
        num_preempted_chat = self._num_preempted_reqs
        super()._preempt_request(request, timestamp, drop_stale_output)
        if request.poc is not None:
            self._num_preempted_reqs = num_preempted_chat
            self._counts["preemptions"] += 1
            self.waiting.remove_request(request)
            self._waiting_nonces[request.request_id] = request
            self._waiting_nonces.move_to_end(request.request_id, last=False)

    def _free_request(
        self, request: Request, delay_free_blocks: bool = False
    ) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        if request.poc is not None:
            self._waiting_nonces.pop(request.request_id, None)
            self._num_nonces -= 1
        return super()._free_request(request, delay_free_blocks)

    def get_request_counts(self) -> tuple[int, int]:
        num_running, num_waiting = super().get_request_counts()
        return num_running, num_waiting + (
            0 if self._in_step else len(self._waiting_nonces)
        )

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and self._counts:
            stats.poc_counts = dict(self._counts)
            self._counts.clear()
        return stats


class AsyncPocScheduler(PocScheduler, AsyncScheduler):
    pass
