"""PoC's real scheduler and upstream's KV manager, with a clock in place of a GPU."""

import copy
import json
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import msgspec
import numpy as np
import torch

from benchmarks.window.record import LAYOUTS
from vllm.config import VllmConfig
from vllm.config.poc import PocConfig
from vllm.gonka.models import DECODE_LEN
from vllm.poc.engine import scheduler as poc_scheduler
from vllm.poc.engine import startup
from vllm.poc.service.workloads import DecodeWorkload
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheConfig,
    KVCacheGroup,
    MambaSpec,
)
from vllm.v1.nonce import Window
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.results import StepResults
from vllm.v1.structured_output import StructuredOutputManager

STEP_TOKENS = 32_768
_WORKLOAD = DecodeWorkload("block", "key", DECODE_LEN, 12, max_tokens=DECODE_LEN)


@dataclass(frozen=True)
class Setup:
    """A step takes `fixed` seconds, and `per_token` more for each token."""

    name: str
    model: str
    wave: int
    """The nonces that fit the KV cache at their longest."""
    num_slots: int
    fixed: float
    per_token: float

    @classmethod
    def fitted(
        cls, name: str, model: str, wave: int, num_slots: int, fixed: float, rate: float
    ) -> "Setup":
        """With the cost of a token at which whole waves give `rate` nonces a second."""
        num_steps = DECODE_LEN + wave * DECODE_LEN / STEP_TOKENS
        per_token = (wave / rate - num_steps * fixed) / (wave * 2 * DECODE_LEN)
        return cls(name, model, wave, num_slots, fixed, per_token)


def _group(index: int, recorded: dict[str, Any]) -> KVCacheGroup:
    """The scheduler counts blocks, and never asks how many bytes they hold."""
    size = recorded["block_size"]
    spec: Any = AttentionSpec(size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    if recorded["is_recurrent"]:
        spec = MambaSpec(size, shapes=((1,),), dtypes=(torch.float32,))
    config = getattr(managers, recorded["manager"]).config(**recorded["params"])
    return KVCacheGroup({f"layer.{index}": spec}, config, size)


class Round:
    """What a round did. Its times are in seconds from its start."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.num_preempted = self.num_mixed_steps = self.largest_batch = 0

    def paid(self, closes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.ends, closes, side="right")


class Simulation:
    def __init__(
        self, base: VllmConfig, setup: Setup, scale: int, is_uneven: bool = False
    ) -> None:
        """A request stands for `scale` nonces.

        Uneven steps break the scheduler's own model of them: they are noisy, stall now
        and then, and slow down as their nonces grow.
        """
        self.setup, self._scale, self._is_uneven = setup, scale, is_uneven
        self.wave = setup.wave // scale
        self._base, self._layout = base, json.loads(LAYOUTS.read_text())[setup.model]
        waves = self._scheduler(1 << 16)._lanes.ordinary.waves
        ends = range(DECODE_LEN + 1, 2 * DECODE_LEN + 1)
        self.scheduler = self._scheduler(
            1 + self.wave * max(map(waves._num_blocks, ends))
        )
        self.now, self._random = 0.0, random.Random(0)
        self._serials, self._request = count(), _WORKLOAD.request("", 0)

    def _scheduler(self, num_blocks: int) -> Any:
        config, layout = copy.deepcopy(self._base), self._layout
        config.scheduler_config.max_num_seqs = self.setup.num_slots // self._scale
        config.scheduler_config.async_scheduling = True
        config.cache_config.num_gpu_blocks = num_blocks
        config.cache_config.block_size = layout["block_size"]
        config.cache_config.enable_prefix_caching = layout["prefix_caching"]
        startup.enable(config, PocConfig(step_tokens=STEP_TOKENS // self._scale))
        groups = [_group(*each) for each in enumerate(layout["groups"])]
        return config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(num_blocks, [], groups, **layout["cache"]),
            block_size=layout["scheduler_block_size"],
            hash_block_size=layout["cache"]["hash_block_size"],
            structured_output_manager=StructuredOutputManager(config),
        )

    def _seconds(self, requests: list[Request], num_tokens: int) -> float:
        per_token, noise = self._scale * self.setup.per_token, 1.0
        if self._is_uneven:
            noise = self._random.gauss(1, 0.03)
            noise += (self._random.random() < 0.002) * 2
            if num_tokens == len(requests):
                length = sum(r.num_computed_tokens for r in requests) / num_tokens
                per_token *= 0.5 + 0.5 * length / DECODE_LEN
            else:
                per_token *= 0.75
        return noise * (self.setup.fixed + per_token * num_tokens)

    def _add(self, window: Window | None) -> None:
        assert self._request.poc is not None
        self._request.request_id = str(next(self._serials))
        self._request.poc = msgspec.structs.replace(self._request.poc, window=window)
        self.scheduler.add_request(
            Request.from_engine_core_request(self._request, None)
        )

    def run(
        self,
        seconds: float,
        num_in_flight: Callable[[float], int],
        closes: tuple[float, ...] = (),
    ) -> Round:
        """Mine with two steps in flight. Without `closes`, waves are not planned."""
        scheduler, result, start = self.scheduler, Round(), self.now
        serial, launched = next(self._serials), deque[Any]()
        clock = SimpleNamespace(monotonic=lambda: self.now)
        with patch.object(poc_scheduler, "time", clock):
            while (elapsed := self.now - start) < seconds:
                for _ in range(num_in_flight(elapsed) - len(scheduler.requests)):
                    self._add(Window(serial, elapsed, closes) if closes else None)
                launched.append(self._launch(result))
                if len(launched) == 2:
                    num_ended = self._finish(*launched.popleft())
                    result.ends += [self.now - start] * num_ended * self._scale
            scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
            self._finish(*launched.pop())
        return result

    def _launch(self, result: Round) -> tuple[Any, ModelRunnerOutput, float]:
        step = self.scheduler.schedule()
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        num_tokens = step.total_num_scheduled_tokens
        decoding = sum(r.num_computed_tokens > DECODE_LEN for r in requests)
        result.num_preempted += len(step.preempted_req_ids)
        result.num_mixed_steps += 0 < decoding < len(requests)
        result.largest_batch = max(result.largest_batch, decoding * self._scale)
        output = ModelRunnerOutput(
            req_ids=list(step.num_scheduled_tokens),
            sampled_token_ids=[[] if r.is_prefill_chunk else [7] for r in requests],
            results=StepResults(nonces=np.zeros((len(requests), 1))),
        )
        # Even a step with nothing in it takes the host a moment.
        return step, output, self._seconds(requests, num_tokens) if requests else 0.001

    def _finish(self, step: Any, output: ModelRunnerOutput, seconds: float) -> int:
        self.now += seconds
        replies = self.scheduler.update_from_output(step, output).values()
        return sum(out.result is not None for each in replies for out in each.outputs)

    def ours(self, seconds: float, closes: tuple[float, ...]) -> Round:
        """The first nonce comes alone, as it does from the API server."""
        return self.run(seconds, lambda now: 2 * self.wave if now else 1, closes)

    def whole_waves(self, seconds: float) -> Round:
        return self.run(seconds, lambda _: 2 * self.wave)

    def network(self, seconds: float) -> Round:
        """The network's engine starts four groups 8 s apart, and refills each."""
        return self.run(seconds, lambda now: self.wave * min(4, 1 + int(now // 8)) // 4)
