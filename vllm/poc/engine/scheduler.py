"""The scheduler under `--enable-poc`. Every step is either all chat or all PoC.

Upstream's `schedule` runs once per step and is shown only one kind of request, so its
admission, chunking and preemption work unchanged. Between steps both kinds share one
`running` list, but waiting nonces are kept apart from waiting chat. `policy` decides
which kind runs, and `waves` which nonces.
"""

import time
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from vllm.config.poc import PocConfig
from vllm.logger import init_logger
from vllm.poc.engine.policy import Demand, StepPolicy
from vllm.poc.engine.waves import Plan, Waves
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.nonce import NonceParams
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.results import NonceResult

logger = init_logger(__name__)

# The most of PoC's share that the self-check takes. It lets a check end on a busy host.
_PROBE_SHARE = 0.02


def _nonce(request: Request) -> NonceParams:
    assert request.poc is not None
    return request.poc


class PocScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._waiting_nonces: OrderedDict[str, Request] = OrderedDict()
        self._held_probes: dict[str, Request] = {}
        self._in_step = False
        super().__init__(*args, **kwargs)
        config = self._config = PocConfig.of(self.vllm_config)
        self._waves = Waves(
            self.vllm_config, self.kv_cache_manager, self.max_num_active_reqs
        )
        self._step_policy = StepPolicy(config.guaranteed_share)
        # Launch times of unfinished steps, whether both kinds wanted each, and whether
        # it counts in PoC's metrics.
        self._launches: deque[tuple[float, bool, bool]] = deque()
        self._last_finish = 0.0
        self._poc_had_engine = False
        self._num_nonces = self._num_probes = 0
        self._step_keys: Counter[Hashable] = Counter()
        self._ended: dict[str, list[int]] = {}
        self._counts: Counter[str] = Counter()
        logger.info(
            "%s: PoC steps of %d tokens", type(self).__name__, config.step_tokens
        )

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        demand = self._demand()
        if not demand.poc:
            self._step_policy.forgive()
        share = self._config.guaranteed_share
        only_probes = self._num_nonces == self._num_probes
        self._step_policy.share = min(share, _PROBE_SHARE) if only_probes else share
        poc, counted = self._step_policy.poc_goes(demand), False
        if poc:
            leader, plan = self._plan()
            output, counted = self._schedule_nonces(plan), not leader.way.is_probe
        else:
            with self._chat_view():
                output = super().schedule(throttle_prefills)

        empty = not output.total_num_scheduled_tokens
        self._step_policy.launched(demand, poc, empty)
        if not empty:
            if counted:
                self._counts["steps"] += 1
                self._counts["steps_overlapped"] += bool(self._launches)
            elif not poc and self._poc_had_engine and demand.poc:
                self._counts["yields"] += 1
            self._launches.append((time.monotonic(), demand.contested, counted))
            self._poc_had_engine = counted
        return output

    def _schedule_nonces(self, plan: Plan) -> SchedulerOutput:
        with self._poc_view(plan):
            output = super().schedule()
        if plan.pauses_decoding and not output.total_num_scheduled_tokens:
            self._waves.is_full = self._pause_state == PauseState.UNPAUSED
        # Send only new nonces' parameters. Workers keep them while a nonce has a slot.
        arrivals = (new.req_id for new in output.scheduled_new_reqs)
        output.poc = {name: _nonce(self._waiting_nonces.pop(name)) for name in arrivals}
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        is_poc = scheduler_output.poc is not None
        if scheduler_output.total_num_scheduled_tokens:
            launch, contested, counted = self._launches.popleft()
            now = time.monotonic()
            if contested:
                # Steps overlap under async scheduling; count each moment once.
                seconds = now - max(launch, self._last_finish)
                self._step_policy.charge(is_poc, seconds)
            self._last_finish = now
            if counted:
                graph = model_runner_output.cudagraph_stats
                self._counts[f"graph_{graph.runtime_mode if graph else 'NONE'}"] += 1
        self._ended.clear()
        replies = super().update_from_output(scheduler_output, model_runner_output)
        if is_poc:
            self._attach_results(replies.values(), model_runner_output)
        return replies

    def _attach_results(
        self, replies: Iterable[EngineCoreOutputs], step: ModelRunnerOutput
    ) -> None:
        """Send a nonce's whole result when it ends, and nothing at the steps before.

        That spares the API server an output per nonce and step. One output is always
        kept, because the network's node manager restarts an engine that seems idle.
        """
        rows = step.results.nonces if step.results else None
        values = {} if rows is None else dict(zip(step.req_ids, rows, strict=True))
        for reply in replies:
            ended = [out for out in reply.outputs if out.finish_reason is not None]
            for output in ended:
                name = output.request_id
                if output.finish_reason is FinishReason.LENGTH and name in values:
                    output.result = NonceResult(self._ended[name], values[name])
            reply.outputs = ended or reply.outputs[:1]

    def _demand(self) -> Demand:
        if not self._num_nonces:
            return Demand(chat=True, poc=False)
        chat = []
        if len(self.requests) > self._num_nonces:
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
        hidden = []
        if len(running) < len(self.running):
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
            # PoC cannot use its share of the time if chat holds every sequence slot, so
            # one slot is reserved for it.
            num_slots -= 1
        if self._step_policy.poc_is_starved:
            num_slots = 0
        self._make_room_for_chat(chat, num_slots)
        with self._showing(chat, num_slots):
            yield

    def _make_room_for_chat(self, chat: list[Request], num_slots: int) -> None:
        """Preempt nonces until chat fits, which upstream's admission never does."""
        nonces = [request for request in self.running if request.poc is not None]
        if self._step_policy.share:
            # Spare the oldest nonce, or chat could keep it from ever finishing.
            del nonces[:1]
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

    def _plan(self) -> tuple[NonceParams, Plan]:
        """The next PoC step, and a nonce that stands for all those in it."""
        running = self.running
        if len(self.requests) > self._num_nonces:
            running = [request for request in running if request.poc is not None]
        waiting: Iterable[Request] = self._waiting_nonces.values()
        # The oldest nonce with work left decides which block hash this step serves.
        unfinished = (
            r for r in running if r.num_computed_tokens < _nonce(r).num_positions
        )
        leader = next(chain(unfinished, waiting, running))
        oldest = next(iter(waiting), leader)
        if len(self._step_keys) > 1:
            key = _nonce(leader).step_key
            running = [r for r in running if _nonce(r).step_key == key]
            waiting = (r for r in waiting if _nonce(r).step_key == key)
            # The longest-waiting nonce cannot share these steps. Admit no more until
            # the running ones end, or a round would keep it out for ever.
            if _nonce(oldest).step_key != key:
                waiting, oldest = (), leader
        nonce = _nonce(leader)
        if nonce.chain:
            plan = self._waves.plan_decode(running, waiting, oldest)
        else:
            plan = self._waves.plan_prefill(running, waiting)
        most = self._config.tokens_on(nonce.way.path)
        return nonce, replace(plan, num_tokens=min(plan.num_tokens, most))

    @contextmanager
    def _poc_view(self, plan: Plan) -> Iterator[None]:
        num_tokens = plan.num_tokens
        if plan.entering and not self.scheduler_config.enable_chunked_prefill:
            num_tokens = max(num_tokens, plan.entering[0].num_tokens)
            num_tokens = min(num_tokens, self.scheduler_config.max_num_batched_tokens)
        with self._showing(
            plan.running,
            self.max_num_active_reqs,
            waiting=FCFSRequestQueue(plan.entering),
            kv_holding_waiting=FCFSRequestQueue(),
            async_kv_waiting=FCFSRequestQueue(),
            max_num_scheduled_tokens=num_tokens,
            cache_aware_window=0,
            # Nonces never use speculative decoding.
            num_spec_tokens=0,
            dynamic_sd_lookup=None,
        ):
            yield

    def _enqueue_waiting_request(self, request: Request) -> None:
        if request.poc is None:
            super()._enqueue_waiting_request(request)
        elif not request.poc.way.is_probe:
            self._enqueue_nonce(request)
        else:
            self._held_probes[request.request_id] = request
            if not request.poc.awaits_next:
                for probe in self._held_probes.values():
                    self._enqueue_nonce(probe)
                self._held_probes.clear()

    def _enqueue_nonce(self, request: Request) -> None:
        self._waiting_nonces[request.request_id] = request
        self._num_nonces += 1
        self._num_probes += _nonce(request).way.is_probe
        self._step_keys[_nonce(request).step_key] += 1

    def _preempt_request(
        self, request: Request, timestamp: float, drop_stale_output: bool = False
    ) -> None:
        num_preempted_chat = self._num_preempted_reqs
        super()._preempt_request(request, timestamp, drop_stale_output)
        if request.poc is not None:
            self._num_preempted_reqs = num_preempted_chat
            self._counts["preemptions"] += not request.poc.way.is_probe
            self._waves.is_full = True
            self.waiting.remove_request(request)
            self._waiting_nonces[request.request_id] = request
            self._waiting_nonces.move_to_end(request.request_id, last=False)

    def _free_request(
        self, request: Request, delay_free_blocks: bool = False
    ) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        was_held = self._held_probes.pop(request.request_id, None) is not None
        if request.poc is not None and not was_held:
            self._waiting_nonces.pop(request.request_id, None)
            self._num_nonces -= 1
            self._num_probes -= request.poc.way.is_probe
            self._step_keys -= Counter([request.poc.step_key])
            self._ended[request.request_id] = list(request.output_token_ids)
            self._waves.is_full = False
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
