"""NaN that one request leaves in the KV cache must not reach later ones.

Attention kernels read whole tiles and give masked positions the weight zero, but zero
times NaN is NaN. So NaN travels in two ways. It stays in the unwritten end of a block
that the next request is given. And where a tile spans several blocks, it spreads back
through its own prompt, into blocks that the prefix cache then offers to other prompts.

To keep this cheap, workers check one number for each request, and no block is cleared
until one of those numbers is NaN.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from vllm.logger import init_logger

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

logger = init_logger(__name__)


def flag(output: "SamplerOutput", hidden: torch.Tensor, batch: "InputBatch") -> None:
    """On a worker: mark the requests that met NaN, without waiting for the device.

    A request's last position attends to its cache, and the projection after attention
    spreads NaN over the whole state, so it is enough to check one element of that
    state.
    """
    # With VLLM_COMPUTE_NANS_IN_LOGITS, upstream has already filled in `num_nans`.
    if output.num_nans is None:
        last_rows = batch.query_start_loc[1 : batch.num_reqs + 1] - 1
        output.num_nans = hidden.flatten(1)[last_rows, 0].isnan().view(torch.uint8)


def contain(scheduler: "Scheduler", num_nans: Mapping[str, int] | None) -> None:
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
    spoiled = [scheduler.requests.get(id_) for id_, count in num_nans.items() if count]
    # Evict once for each request, and never for a nonce, which is not cached. The whole
    # prefix cache is evicted, because an aborted request or a sliding window may
    # already have released the spoiled blocks.
    if any(r is None or (r.poc is None and not r.num_nans_in_logits) for r in spoiled):
        cache.evict_blocks(set(range(cache.block_pool.num_gpu_blocks)))
