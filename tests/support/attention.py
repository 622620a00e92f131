"""Upstream's Triton attention in torch, for tests that are about other things."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.tape import as_kernel
from vllm.v1.attention.backends import triton_attn


def _write(key, value, key_cache, value_cache, slots, *_):
    [rows] = (slots >= 0).nonzero(as_tuple=True)
    where = slots[rows] // key_cache.shape[1], slots[rows] % key_cache.shape[1]
    key_cache[where], value_cache[where] = key[rows], value[rows]


def _attend(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    """Causal, with no window. A request that is only padding has no keys."""
    starts = cu_seqlens_q.tolist()
    for index, length in enumerate(seqused_k.tolist()):
        rows = slice(starts[index], starts[index + 1])
        if not 0 < (count := len(q[rows])) <= length:
            continue
        blocks = block_table[index, : -(-length // k.shape[1])]
        keys, values = (cache[blocks].flatten(0, 1)[:length] for cache in (k, v))
        out[rows] = scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in (q[rows], keys, values)),
            attn_mask=torch.ones(count, length, dtype=torch.bool).tril(length - count),
            scale=softmax_scale,
            enable_gqa=True,
        ).transpose(0, 1)


def install():
    triton_attn.triton_reshape_and_cache_flash = as_kernel(_write)
    triton_attn.unified_attention = as_kernel(_attend)
