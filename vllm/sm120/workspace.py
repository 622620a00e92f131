"""The scratch memory of DeepSeek-V4's sparse attention on SM120 cards.

Upstream gives it a fixed size. With all the heads on one card and a long context that
is too little, and FlashInfer raises an error while the CUDA graphs are captured.
"""

from typing import TYPE_CHECKING

from vllm.utils.math_utils import cdiv, round_up

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# FlashInfer splits the keys into parts, for a batch of up to so many tokens.
_MAX_TOKENS, _KEYS_PER_PART = 64, 64
# A part leaves 512 bfloat16 values and a float32 for each token and head.
_PART_BYTES = 512 * 2 + 4
# The most compressed layers keep a key for so many tokens, in rows of so many keys.
_TOKENS_PER_KEY, _KEY_ALIGNMENT = 128, 128


def attention_bytes(config: "VllmConfig", num_heads: int, window: int) -> int:
    """Enough for any layer, which attends to a window and to compressed keys."""
    model = config.model_config
    whole_context = round_up(cdiv(model.max_model_len, _TOKENS_PER_KEY), _KEY_ALIGNMENT)
    compressed = max(model.hf_config.index_topk, whole_context)
    num_parts = cdiv(window, _KEYS_PER_PART) + cdiv(compressed, _KEYS_PER_PART)
    # One more part covers the merged result and the buffers' alignment.
    return _MAX_TOKENS * num_heads * (num_parts + 1) * _PART_BYTES
