"""The protocol's primitives, as functions that Triton kernels call."""

import triton
import triton.language as tl

from vllm.poc.kernels.twins import SUM_WIDTH

# A fused multiply-add would skip one of the protocol's roundings.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

PIECE = tl.constexpr(SUM_WIDTH)
"""A reflection takes a row in pieces of this length."""

_SUM_LEVELS = tl.constexpr(SUM_WIDTH.bit_length() - 1)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Cast float32 to `dtype`, to nearest even."""
    # Triton's interpreter would truncate, so the rounding is done by hand.
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        high = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        narrowed = high.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        narrowed = x.to(dtype)
    return narrowed


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(x, dtype).to(tl.float32)


@triton.jit
def load_piece(row: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    columns = start + tl.arange(0, PIECE)
    return tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def ordered_sum(sums: tl.tensor) -> tl.tensor:
    """Halve a piece level by level.

    Adding two values has only one result, whatever layout the compiler picks.
    """
    for level in tl.static_range(1, _SUM_LEVELS + 1):
        sums = tl.sum(tl.reshape(sums, [2, PIECE >> level]), 0)
    return tl.sum(sums, 0)


@triton.jit
def mix(key: tl.tensor, seed: tl.tensor) -> tl.tensor:
    h = key.to(tl.uint32) * 0xCC9E2D51
    h = (((h << 15) | (h >> 17)) * 0x1B873593) ^ seed.to(tl.uint32)
    h = ((h << 13) | (h >> 19)) * 5 + 0xE6546B64
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    return h ^ (h >> 16)


@triton.jit
def _uniform(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return mix(index, seed).to(tl.float32) * 2.3283064365386963e-10  # 2**-32


@triton.jit
def normal_pair(
    low: tl.tensor, high: tl.tensor, seed: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Elements `low` and `high` of `normal(seed)`, which lie half its length apart."""
    radius = tl.sqrt_rn(-2.0 * tl.log(tl.maximum(_uniform(low, seed), 1e-10)))
    angle = 6.283185307179586 * _uniform(high, seed)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit
def step_seed(
    base: tl.tensor, previous: tl.tensor, step: tl.tensor, SALT: tl.constexpr
) -> tl.tensor:
    key = previous.to(tl.uint32) * 0x9E3779B1 + step.to(tl.uint32) * 0x85EBCA77
    return mix(key + SALT, base)
