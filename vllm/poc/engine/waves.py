"""Which nonces share the next PoC step, and how large it is.

Nonces of the decode scheme run in groups, called waves. A wave's prompts run first, in
steps of their own, and then its nonces decode side by side and end together. A step
that mixed prompts with decoding could not use a full CUDA graph. A round's waves
are sized by `pacing`, and any other is as large as the KV cache allows.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.poc import PocConfig
from vllm.logger import init_logger
from vllm.poc.engine.costs import Load
from vllm.poc.engine.pacing import Pacer
from vllm.poc.engine.progress import Progress
from vllm.utils.math_utils import cdiv
from vllm.v1.request import Request

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager

logger = init_logger(__name__)

# Decoding pauses for new nonces' prompts only if they would grow the batch by this
# fraction. Fewer than that wait and join the next wave, which keeps steps with a single
# prompt rare.
_WORTH_A_PAUSE = 1 / 8


@dataclass(frozen=True)
class Lineup:
    """The nonces that one step may run, and its most tokens."""

    running: list[Request]
    entering: list[Request]
    num_tokens: int
    pauses_decoding: bool = False


class Clock(NamedTuple):
    now: float
    in_flight: list[Load]
    """A round's steps that must end before a new one begins."""


def _largest_wave(config: VllmConfig, num_slots: int) -> int:
    """The most nonces in a wave. A pipeline stage's part should fit a CUDA graph."""
    num_stages = config.parallel_config.pipeline_parallel_size
    num_slots = min(num_slots, PocConfig.of(config).step_tokens * num_stages)
    compilation = config.compilation_config
    if compilation.cudagraph_mode.decode_mode() != CUDAGraphMode.FULL:
        return num_slots
    in_graphs = num_stages * (compilation.max_decode_cudagraph_capture_requests or 0)
    # The network measured half the rate without a graph. So a wave that outgrows the
    # graphs pays only if it is more than twice as large.
    if 2 * in_graphs >= num_slots:
        return min(num_slots, in_graphs)
    logger.warning_once(
        "PoC's decode steps of over %d nonces will run without CUDA graphs. Raise "
        "max_decode_cudagraph_capture_requests in --compilation-config to %d.",
        in_graphs // num_stages,
        cdiv(num_slots, num_stages),
    )
    return num_slots


class Waves:
    def __init__(
        self, config: VllmConfig, cache: "KVCacheManager", num_slots: int
    ) -> None:
        self._cache = cache
        self._num_slots = num_slots
        self._num_stages = config.parallel_config.pipeline_parallel_size
        self._steps_in_flight = config.max_concurrent_batches
        self._step_tokens = PocConfig.of(config).step_tokens
        self._largest = _largest_wave(config, num_slots)
        self._pacer: Pacer | None = None
        self._paced_shape = 0, 0
        self.progress = Progress(self._num_stages)
        self._has_new_prompts = self._prompts_shrink = False
        self.is_full = False
        """A nonce did not fit or was preempted, so none is admitted until one ends."""

    def line_up_prefill(
        self, running: list[Request], waiting: Iterable[Request]
    ) -> Lineup:
        """A prefill-scheme step, leaving slots for the other pipeline stages."""
        entering = islice(waiting, max(1, self._num_slots // self._num_stages))
        return Lineup(running, list(entering), self._step_tokens)

    def line_up_decode(
        self,
        running: list[Request],
        waiting: Iterable[Request],
        oldest: Request,
        clock: Clock,
    ) -> Lineup:
        """A decode-scheme step. `oldest`, which waited longest, sizes the wave."""
        room = self._room(running, oldest, clock)
        entering: list[Request] = []
        # Preempted nonces come first, and their wave has been planned for already.
        for request in islice(waiting, max(0, self._largest - len(running))):
            if len(entering) >= room and not request.num_output_tokens:
                break
            entering.append(request)
        unfinished = [request for request in running if request.is_prefill_chunk]
        self.is_full &= bool(running)
        if not self.is_full and (entering or unfinished):
            held = [r for r in running if r.num_computed_tokens <= r.num_prompt_tokens]
            num_decoding = len(running) - len(held)
            if unfinished or len(entering) + len(held) >= _WORTH_A_PAUSE * num_decoding:
                self._free_passed_blocks(held)
                self._has_new_prompts = True
                pauses = len(running) > len(unfinished) and not self._will_shrink(held)
                return Lineup(unfinished, entering, self._step_tokens, pauses)
        if unfinished:
            return Lineup(running, [], self._step_tokens)
        if self._has_new_prompts:
            # A first decode step takes a new block in every cache group. To find none
            # would preempt a nonce, so it waits for the prompts to give theirs back.
            needed = len(running) * self._cache.num_kv_cache_groups
            is_tight = self._cache.block_pool.get_num_free_blocks() < needed
            if is_tight and self._will_shrink(running):
                return Lineup([], [], 0)
            self._free_passed_blocks(running)
            self._has_new_prompts = False
        return Lineup(
            running, [], min(cdiv(len(running), self._num_stages), self._step_tokens)
        )

    def _will_shrink(self, requests: list[Request]) -> bool:
        """Whether a prompt in flight holds blocks that its sliding window will pass."""
        return self._prompts_shrink and any(
            r.num_in_flight_tokens and r.num_computed_tokens <= r.num_prompt_tokens
            for r in requests
        )

    def _free_passed_blocks(self, held: list[Request]) -> None:
        """Free the KV blocks that a finished prompt's sliding window has passed.

        Upstream would do so only at the nonce's next step, which waits for the other
        prompts.
        """
        for request in held:
            done = request.num_computed_tokens - request.num_in_flight_tokens
            self._cache.remove_skipped_blocks(
                request.request_id, max(0, done), request.num_prompt_tokens
            )

    def _room(self, running: list[Request], oldest: Request, clock: Clock) -> int:
        assert oldest.poc is not None
        if len(running) >= self._largest:
            return 0
        pacer = self._pacer_for(oldest)
        planned = self.progress.room(pacer, oldest.poc, running, *clock)
        return max(0, pacer.wave_size - len(running)) if planned is None else planned

    def size_for(self, request: Request) -> int:
        """The most nonces like `request` that fit the KV cache at their longest."""
        return self._pacer_for(request).wave_size

    def _pacer_for(self, request: Request) -> Pacer:
        assert request.poc is not None
        shape = request.poc.seq_len, request.poc.num_positions
        if self._pacer is None or shape != self._paced_shape:
            blocks = [self._num_blocks(end) for end in range(shape[0], shape[1] + 1)]
            self._prompts_shrink = self._num_blocks(shape[0], is_new=True) > blocks[0]
            usable = self._cache.block_pool.num_gpu_blocks - 1  # One is the null block.
            usable -= self._cache.watermark_blocks
            # A pipeline holds a whole turn more in flight.
            lag = 1 if self._num_stages == 1 else 2
            self._pacer = Pacer(blocks, usable, self._largest, lag)
            self._paced_shape = shape
        return self._pacer

    def _num_blocks(self, num_tokens: int, is_new: bool = False) -> int:
        """The KV blocks that a nonce holds, over all cache groups, at `num_tokens`."""
        num_done = 0 if is_new else max(0, num_tokens - self._steps_in_flight)
        return self._cache.coordinator.get_num_blocks_to_allocate(
            request_id="",
            num_tokens=num_tokens,
            new_computed_blocks=self._cache.empty_kv_cache_blocks.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=num_done,
            num_local_computed_tokens=num_done,
            num_tokens_main_model=num_tokens,
        )
