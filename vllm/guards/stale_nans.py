"""NaN that one request leaves in the KV cache must not reach later ones.

Attention kernels read whole tiles and give masked positions the weight zero, but zero
times NaN is NaN. So NaN travels in two ways. It stays in the unwritten end of a block
that the next request is given. And where a tile spans several blocks, it spreads back
through its own prompt, into blocks that the prefix cache then offers to other prompts.

To keep this cheap, workers check only the model's output, and no block is cleared until
that holds a NaN.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from vllm.logger import init_logger

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

logger = init_logger(__name__)


def flag(output: "SamplerOutput", hidden: torch.Tensor, batch: "InputBatch") -> None:
    """On a worker: mark the requests that met NaN, without waiting for the device.

    Every element of every position is looked at. An FP8 linear layer clamps its input,
    which turns NaN into a number, so NaN may stay in the one state where it arose.
    """
    # With VLLM_COMPUTE_NANS_IN_LOGITS, upstream has already filled in `num_nans`.
    if output.num_nans is not None:
        return
    is_nan = hidden[: batch.num_tokens].flatten(1).amax(1).isnan()
    if batch.num_tokens > batch.num_reqs:
        so_far = torch.nn.functional.pad(is_nan.cumsum(0), (1, 0))
        is_nan = so_far[batch.query_start_loc[: batch.num_reqs + 1]].diff() > 0
    output.num_nans = is_nan.view(torch.uint8)


def contain(
    scheduler: "Scheduler", step: "SchedulerOutput", num_nans: Mapping[str, int] | None
) -> None:
    """In the engine core: after a NaN, clear reused blocks and drop cached prefixes.

    It must run before a step's finished requests give up their blocks.
    """
    if not num_nans or not any(num_nans.values()):
        return
    cache = scheduler.kv_cache_manager
    if not scheduler.needs_kv_cache_zeroing:
        logger.warning("The model gave NaN. KV blocks are now cleared before reuse.")
        scheduler.needs_kv_cache_zeroing = True
        for manager in cache.coordinator.single_type_managers:
            manager._record_new_block_ids = manager.zeroes_new_blocks
    if step.poc is not None:  # A nonce's blocks are never cached.
        return
    spoiled = [scheduler.requests.get(id_) for id_, count in num_nans.items() if count]
    # Evict once for each request. The whole prefix cache is evicted, because an aborted
    # request or a sliding window may already have released the spoiled blocks.
    if any(r is None or not r.num_nans_in_logits for r in spoiled):
        cache.evict_blocks(set(range(cache.block_pool.num_gpu_blocks)))
