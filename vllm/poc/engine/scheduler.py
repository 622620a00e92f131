"""The scheduler under `--enable-poc`. Every step is either all chat or all PoC.

Upstream's `schedule` runs once per step and is offered only one kind of request, so its
admission, chunking and preemption work unchanged. Both kinds share one `running` list,
but waiting nonces are kept apart from waiting chat. `policy` decides which kind runs,
and `lanes` and `waves` which nonces.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from vllm.config.poc import PocConfig
from vllm.logger import init_logger
from vllm.poc.engine.costs import Load
from vllm.poc.engine.lanes import Lane, Lanes, nonce_of
from vllm.poc.engine.policy import Demand, StepPolicy
from vllm.poc.engine.waves import Clock, Waves
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.nonce import NonceParams
from vllm.v1.offer import Offer
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.results import NonceResult

logger = init_logger(__name__)

# The most of PoC's share that the self-check takes. It lets a check end on a busy host.
_PROBE_SHARE = 0.02
# In any other status, a waiting request waits for something besides room.
_READY = RequestStatus.WAITING, RequestStatus.PREEMPTED


class _Launch(NamedTuple):
    """A step that has not finished yet."""

    time: float
    lane: Lane | None
    """None in a step of chat's."""
    leader: NonceParams | None
    """A nonce that stands for all those in the step."""
    load: Load
    is_contested: bool

    @property
    def is_counted(self) -> bool:
        """Whether it shows in PoC's metrics."""
        return self.leader is not None and not self.leader.way.is_probe

    @property
    def is_a_rounds(self) -> bool:
        return self.leader is not None and self.leader.window is not None


def _within(num_tokens: int, requests: Iterable[Request]) -> Iterable[Request]:
    """Those that a step of `num_tokens` would begin."""
    for request in requests:
        if num_tokens <= 0:
            return
        yield request
        num_tokens -= request.num_tokens


class PocScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self._config = PocConfig.of(self.vllm_config)
        self._lanes = Lanes(
            partial(
                Waves, self.vllm_config, self.kv_cache_manager, self.max_num_active_reqs
            )
        )
        self._held_probes: dict[str, Request] = {}
        self._step_policy = StepPolicy(0)
        self._launches: deque[_Launch] = deque()
        self._last_finish = 0.0
        self._poc_had_engine = False
        self._num_probes = 0
        self._ended: dict[str, list[int]] = {}
        self._counts: Counter[str] = Counter()
        logger.info(
            "%s: PoC steps of %d tokens", type(self).__name__, config.step_tokens
        )

    @property
    def _may_enter(self) -> bool:
        return self.pause_state == PauseState.UNPAUSED

    def schedule(
        self, throttle_prefills: bool = False, offer: Offer | None = None
    ) -> SchedulerOutput:
        demand = self._demand()
        if not demand.poc:
            self._step_policy.forgive()
        share = self._config.guaranteed_share(bool(self._lanes.urgent.num_nonces))
        only_probes = self._lanes.num_nonces == self._num_probes
        self._step_policy.share = min(share, _PROBE_SHARE) if only_probes else share
        poc, lane, leader = self._step_policy.poc_goes(demand), None, None
        if poc:
            lane = self._lanes.next(self._may_enter)
            output, leader = self._schedule_nonces(lane)
        else:
            output = super().schedule(throttle_prefills, self._offer_chat())

        num_tokens = output.total_num_scheduled_tokens
        self._step_policy.launched(demand, poc, not num_tokens)
        if num_tokens:
            is_long = num_tokens > len(output.num_scheduled_tokens)
            load = Load(num_tokens, is_long or bool(output.scheduled_new_reqs))
            launch = _Launch(time.monotonic(), lane, leader, load, demand.contested)
            if launch.is_counted:
                self._counts["steps"] += 1
                self._counts["steps_overlapped"] += bool(self._launches)
            elif not poc and self._poc_had_engine and demand.poc:
                self._counts["yields"] += 1
            self._launches.append(launch)
            self._poc_had_engine = launch.is_counted
        return output

    def _demand(self) -> Demand:
        if not (num_nonces := self._lanes.num_nonces):
            return Demand(chat=True, poc=False)
        chat = []
        if len(self.requests) > num_nonces:
            chat = [request for request in self.running if request.poc is None]
        _, num_waiting = super().get_request_counts()
        return Demand(
            chat=bool(chat) or num_waiting > self.num_waiting_for_streaming_input,
            poc=len(chat) < len(self.running) or self._may_enter,
            chat_in_flight=any(request.num_in_flight_tokens for request in chat),
        )

    def _running_in(self, lane: Lane) -> list[Request]:
        if len(self.requests) == lane.num_nonces:
            return self.running
        is_urgent = lane is self._lanes.urgent
        return [r for r in self.running if r.poc and r.poc.is_urgent == is_urgent]

    def _move_last(self, offered: list[Request]) -> int:
        """Put these at the end of `running`, and return the index of the first."""
        if len(offered) < len(self.running):
            chosen = set(offered)
            self.running = [r for r in self.running if r not in chosen] + offered
        return len(self.running) - len(offered)

    def _schedule_nonces(self, lane: Lane) -> tuple[SchedulerOutput, NonceParams]:
        """Returns the step, and a nonce that stands for all those in it."""
        in_flight = [launch.load for launch in self._launches if launch.is_a_rounds]
        clock = Clock(time.monotonic(), in_flight)
        leader, lineup = lane.line_up(self._running_in(lane), self._may_enter, clock)
        entering = lineup.entering
        num_tokens = min(lineup.num_tokens, self._config.tokens_on(leader.way.path))
        if entering and not self.scheduler_config.enable_chunked_prefill:
            num_tokens = max(num_tokens, entering[0].num_tokens)
            num_tokens = min(num_tokens, self.scheduler_config.max_num_batched_tokens)
        if lane is self._lanes.urgent and self._lanes.ordinary.num_nonces:
            victims = self._running_in(self._lanes.ordinary)
            self._make_room(lineup.running, [*_within(num_tokens, entering)], victims)
        offer = Offer(
            self._move_last(lineup.running),
            self.max_num_active_reqs,
            num_tokens,
            len(lineup.running) + len(entering),
            FCFSRequestQueue(entering),
        )
        output = super().schedule(offer=offer)
        if not output.total_num_scheduled_tokens:
            self._lanes.found_no_room(lane)
            lane.waves.is_full |= lineup.pauses_decoding and self._may_enter
        # Send only new nonces' parameters. Workers keep them while a nonce has a slot.
        arrivals = (new.req_id for new in output.scheduled_new_reqs)
        output.poc = {name: nonce_of(lane.waiting.pop(name)) for name in arrivals}
        return output, leader

    def _offer_chat(self) -> Offer | None:
        if not self._lanes.num_nonces:
            return None
        chat = [request for request in self.running if request.poc is None]
        urgent = self._running_in(self._lanes.urgent)
        nonces = urgent + self._running_in(self._lanes.ordinary)
        most = num_slots = self.max_num_active_reqs
        if self._step_policy.share:
            # PoC cannot use its share of the time if chat holds every sequence slot. So
            # one slot is reserved for it, or up to half of them for urgent nonces.
            num_slots -= min(max(1, self._lanes.urgent.num_nonces), most // 2)
            # Chat spares the oldest nonces, or it could keep them from ever finishing.
            half = self._lanes.urgent.waves.size_for(urgent[0]) // 2 if urgent else 0
            del nonces[: max(1, min(half, len(urgent)))]
        if self._step_policy.poc_is_starved:
            num_slots = 0
        queues = chain(self.kv_holding_waiting, self.async_kv_waiting, self.waiting)
        ready = (r for r in queues if r.status in _READY)
        self._make_room(chat, [*islice(ready, max(0, num_slots - len(chat)))], nonces)
        first = self._move_last(chat)
        return Offer(
            first,
            min(first + num_slots, most),
            self.max_num_scheduled_tokens,
            len(chat) + super().get_request_counts()[1],
        )

    def _make_room(
        self, running: list[Request], entering: list[Request], victims: list[Request]
    ) -> None:
        """Preempt the last `victims` until the others fit, as admission never does."""
        if not victims:
            return
        # Each request may also cross into a new block in every cache group.
        spare = len(self.kv_cache_config.kv_cache_groups)
        num_blocks = self.kv_cache_manager.watermark_blocks + sum(
            self._request_remaining_blocks(request) + spare
            for request in running + entering
        )
        num_others = len(entering) + self.num_waiting_for_streaming_input
        while victims and (
            len(self.running) + num_others > self.max_num_active_reqs
            or self.kv_cache_manager.block_pool.get_num_free_blocks() < num_blocks
        ):
            victim = victims.pop()
            self.running.remove(victim)
            self._preempt_request(victim, time.monotonic())

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if scheduler_output.total_num_scheduled_tokens:
            self._account(self._launches.popleft(), model_runner_output)
        self._ended.clear()
        replies = super().update_from_output(scheduler_output, model_runner_output)
        if scheduler_output.poc is not None:
            self._attach_results(replies.values(), model_runner_output)
        return replies

    def _account(self, launch: _Launch, step: ModelRunnerOutput) -> None:
        now = time.monotonic()
        # Steps overlap under async scheduling; count each moment once.
        seconds = now - max(launch.time, self._last_finish)
        self._last_finish = now
        if launch.is_contested:
            self._step_policy.charge(launch.lane is not None, seconds)
        if launch.lane is not None:
            self._lanes.charge(launch.lane, seconds)
        load = None
        if launch.leader is not None and launch.is_a_rounds:
            self._counts["round_tokens"] += launch.load.num_tokens
            load = launch.load if launch.leader.chain else None
        if launch.is_a_rounds or self._lanes.ordinary.num_nonces:
            self._lanes.ordinary.waves.progress.timed(load, seconds)
        if launch.is_counted:
            graph = step.cudagraph_stats
            self._counts[f"graph_{graph.runtime_mode if graph else 'NONE'}"] += 1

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

    def _enqueue_waiting_request(self, request: Request) -> None:
        if request.poc is None:
            super()._enqueue_waiting_request(request)
        elif not request.poc.way.is_probe:
            self._lanes.of(request).add(request, time.monotonic())
        else:
            self._held_probes[request.request_id] = request
            if not request.poc.awaits_next:
                for probe in self._held_probes.values():
                    self._lanes.ordinary.add(probe, time.monotonic())
                self._num_probes += len(self._held_probes)
                self._held_probes.clear()

    def _preempt_request(
        self, request: Request, timestamp: float, drop_stale_output: bool = False
    ) -> None:
        num_preempted_chat = self._num_preempted_reqs
        super()._preempt_request(request, timestamp, drop_stale_output)
        if request.poc is not None:
            self._num_preempted_reqs = num_preempted_chat
            self._counts["preemptions"] += not request.poc.way.is_probe
            self.waiting.remove_request(request)
            self._lanes.of(request).put_back(request)

    def _free_request(
        self, request: Request, delay_free_blocks: bool = False
    ) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
        was_held = self._held_probes.pop(request.request_id, None) is not None
        # An urgent nonce takes the room that chat leaves, too.
        self._lanes.urgent.waves.is_full = False
        if request.poc is not None and not was_held:
            self._lanes.of(request).remove(request)
            self._lanes.ordinary.waves.is_full = False
            self._num_probes -= request.poc.way.is_probe
            self._ended[request.request_id] = list(request.output_token_ids)
        return super()._free_request(request, delay_free_blocks)

    def get_request_counts(self) -> tuple[int, int]:
        num_running, num_waiting = super().get_request_counts()
        return num_running, num_waiting + self._lanes.num_waiting

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and self._counts:
            stats.poc_counts = dict(self._counts)
            self._counts.clear()
        return stats


class AsyncPocScheduler(PocScheduler, AsyncScheduler):
    pass
