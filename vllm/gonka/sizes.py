"""Default step and CUDA graph sizes on a GPU, under `VLLM_POC_PROFILE=gonka`.

A size that the host gives is kept.
"""

from copy import copy, deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.deepseek_v4_utils import get_compress_ratios
from vllm.utils.mem_constants import GiB_bytes

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

logger = init_logger(__name__)

STEP_TOKENS = (32_768, 16_384)
# This much is set aside for CUDA's context, NCCL's buffers and the CUDA graphs.
_RESERVED_BYTES = 3 * GiB_bytes
# The lower of upstream's two defaults for --gpu-memory-utilization.
_DEFAULT_SHARE = 0.92
# The bytes of compressor state that a layer of DeepSeek-V4 keeps for each token in
# flight, by its compression ratio, and the factor that padding to whole blocks adds.
_COMPRESSOR_BYTES, _BLOCK_PADDING = {4: 10_240, 128: 4096}, 1.3
_GRAPH_SIZES = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
)


def weight_bytes(model: "ModelConfig") -> int:
    """The weights' size, from the checkpoint's headers. 0 if it is not safetensors."""
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    extents = (
        t["data_offsets"] for name, t in tensors.items() if name != "__metadata__"
    )
    return sum(end - begin for begin, end in extents)


def step_tokens_that_fit(
    model: "ModelConfig",
    parallel: "ParallelConfig",
    cache_dtype: str,
    free_bytes: float,
) -> int:
    """The largest of `STEP_TOKENS` that leaves KV cache for one whole context, or 0.

    The size must be fixed before the weights load, and too large a step would stop the
    server from starting. So the memory of the step and of the cache is estimated on the
    high side.
    """
    # A token needs a hidden state into and out of each of its experts, and 16 more are
    # allowed for the other activations.
    num_states = 2 * model.get_num_experts_per_tok() + 16
    step_bytes_per_token = 2 * model.get_hidden_size() * num_states
    # Upstream reserves DeepSeek-V4's compressor states for every step in flight, and
    # there is one more such step than there are pipeline stages.
    ratios = get_compress_ratios(model.hf_text_config)
    stages = parallel.pipeline_parallel_size
    states = sum(_COMPRESSOR_BYTES.get(ratio, 0) for ratio in ratios) / stages
    step_bytes_per_token += round(states * _BLOCK_PADDING) * (stages + 1)
    cache_bytes = (
        model.max_model_len
        * model.get_num_layers_by_block_type(parallel, "attention")
        * model.get_num_kv_heads(parallel)
        * model.get_head_size()
        * (1 if model.use_mla else 2)
        * (1 if cache_dtype.startswith("fp8") else 2)
    )
    room = free_bytes - _RESERVED_BYTES - cache_bytes
    return next((n for n in STEP_TOKENS if n * step_bytes_per_token <= room), 0)


def fit(
    args: "EngineArgs",
    usage: "UsageContext | None",
    model: "ModelConfig",
    parallel: "ParallelConfig",
) -> None:
    """Set the sizes in `args`. Call it before upstream fills in its own defaults."""
    assert args.poc_config is not None
    if not current_platform.is_cuda_alike():
        return
    stock = copy(args)
    stock._set_default_max_num_seqs_and_batched_tokens_args(usage, model, parallel)
    assert stock.max_num_seqs
    assert stock.max_num_batched_tokens

    sources = args, args.compilation_config
    if all(getattr(s, name, None) is None for s in sources for name in _GRAPH_SIZES):
        # By default, upstream captures graphs for at most 512 sequences on most cards.
        args.compilation_config = deepcopy(args.compilation_config)
        args.compilation_config.max_decode_cudagraph_capture_requests = (
            stock.max_num_seqs
        )

    if args.max_num_batched_tokens or args.max_num_scheduled_tokens:
        return
    num_tokens = args.poc_config.step_tokens
    # A KV cache size that the host gives was measured with upstream's step size, and
    # may leave no memory for larger steps.
    may_choose = not num_tokens and not args.kv_cache_memory_bytes
    if may_choose and (weights := weight_bytes(model)):
        share = args.gpu_memory_utilization or _DEFAULT_SHARE
        free = share * current_platform.get_device_total_memory()
        free -= weights / parallel.world_size
        num_tokens = step_tokens_that_fit(model, parallel, args.kv_cache_dtype, free)
    num_tokens = min(num_tokens, stock.max_num_seqs * model.max_model_len)
    if num_tokens <= stock.max_num_batched_tokens:
        logger.info(
            "PoC's steps keep to chat's %d tokens", stock.max_num_batched_tokens
        )
        return
    args.poc_config = replace(args.poc_config, step_tokens=num_tokens)
    args.max_num_batched_tokens = num_tokens
    # Chat's steps keep upstream's size.
    args.max_num_scheduled_tokens = stock.max_num_batched_tokens
