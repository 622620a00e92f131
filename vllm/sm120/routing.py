"""Triton kernels that sort tokens by expert and sum their results.

A slot is one of a token's top-k choices, and its position is its row once the slots are
sorted by expert. A slot that is padding, or another rank's, has position -1. There are
no atomics, and a token's slots are summed in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.sm120.ops import BLOCK

SLOTS_PER_STEP = 1024
COLUMNS_PER_PROGRAM = 1024


@triton.jit
def _experts_of(
    ids: tl.tensor,
    expert_map: tl.tensor,
    slots: tl.tensor,
    num_slots: int,
    NUM_GLOBAL: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
) -> tl.tensor:
    """Each slot's local expert, or NUM_LOCAL if it has none."""
    experts = tl.load(ids + slots, slots < num_slots, other=-1).to(tl.int32)
    if NUM_GLOBAL:
        known = (experts >= 0) & (experts < NUM_GLOBAL)
        experts = tl.load(expert_map + experts, known, other=-1).to(tl.int32)
    return tl.where((experts >= 0) & (experts < NUM_LOCAL), experts, NUM_LOCAL)


@triton.jit(do_not_specialize=["num_slots"])
def route_kernel(
    positions: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    num_slots: int,
    NUM_GLOBAL: tl.constexpr,
    NUM_LOCAL: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program for each expert, and a last one for the slots that have none."""
    expert = tl.program_id(0)
    earlier = tl.zeros((STEP,), tl.int32)
    for first in range(0, num_slots, STEP):
        slots = first + tl.arange(0, STEP)
        experts = _experts_of(ids, expert_map, slots, num_slots, NUM_GLOBAL, NUM_LOCAL)
        earlier += (experts < expert).to(tl.int32)
    row = tl.sum(earlier)
    tl.store(offsets + expert, row)
    for first in range(0, num_slots, STEP):
        slots = first + tl.arange(0, STEP)
        experts = _experts_of(ids, expert_map, slots, num_slots, NUM_GLOBAL, NUM_LOCAL)
        mine = (experts == expert) & (slots < num_slots)
        rows = row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(positions + slots, tl.where(expert < NUM_LOCAL, rows, -1), mine)
        row += tl.sum(mine.to(tl.int32))


@triton.jit(do_not_specialize=["token_stride", "block_stride", "num_slots"])
def permute_kernel(
    out: tl.tensor,
    out_scales: tl.tensor,
    x: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    token_stride: int,
    block_stride: int,
    num_slots: int,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    row = tl.load(positions + slot).to(tl.int64)
    token = (slot // TOP_K).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted = (columns < WIDTH) & (row >= 0)
    values = tl.load(x + token * WIDTH + columns, wanted)
    tl.store(out + row * WIDTH + columns, values, wanted)
    blocks = tl.program_id(1) * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)
    scaled = (blocks < WIDTH // BLOCK) & (row >= 0)
    factors = tl.load(scales + token * token_stride + blocks * block_stride, scaled)
    tl.store(out_scales + blocks.to(tl.int64) * num_slots + row, factors, scaled)


@triton.jit
def combine_kernel(
    out: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    WEIGHTED: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        row = tl.load(positions + slot).to(tl.int64)
        wanted = (columns < WIDTH) & (row >= 0)
        term = tl.load(rows + row * WIDTH + columns, wanted, other=0).to(tl.float32)
        if WEIGHTED:
            # A padding slot's weight may be anything.
            term *= tl.load(weights + slot, row >= 0, other=0).to(tl.float32)
        total += term
    result = total.to(out.dtype.element_ty)
    tl.store(out + token * WIDTH + columns, result, columns < WIDTH)


def route(
    topk_ids: Tensor, expert_map: Tensor | None, num_experts: int
) -> tuple[Tensor, Tensor]:
    """Each slot's position, and the row at which each local expert starts."""
    ids = topk_ids.contiguous()
    positions = torch.empty_like(ids, dtype=torch.int32)
    offsets = positions.new_empty(num_experts + 1)
    route_kernel[(num_experts + 1,)](
        positions,
        offsets,
        ids,
        None if expert_map is None else expert_map.contiguous(),
        ids.numel(),
        NUM_GLOBAL=0 if expert_map is None else len(expert_map),
        NUM_LOCAL=num_experts,
        STEP=SLOTS_PER_STEP,
    )
    return positions, offsets


def permute(x: Tensor, scales: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Copy each token to its slots' positions. The other rows are not initialised."""
    num_slots, width = positions.numel(), x.shape[1]
    out = x.new_empty((num_slots, width))
    # Column-major, so that a tile's scales are adjacent.
    out_scales = scales.new_empty((width // BLOCK, num_slots)).T
    permute_kernel[(num_slots, triton.cdiv(width, COLUMNS_PER_PROGRAM))](
        out.view(torch.uint8),
        out_scales,
        x.contiguous().view(torch.uint8),
        scales,
        positions,
        *scales.stride(),
        num_slots,
        TOP_K=positions.shape[1],
        WIDTH=width,
        BLOCK=BLOCK,
        COLUMNS=COLUMNS_PER_PROGRAM,
    )
    return out, out_scales


def combine(
    out: Tensor, rows: Tensor, positions: Tensor, weights: Tensor | None
) -> None:
    """Write each token's weighted sum of its slots' rows."""
    (num_tokens, top_k), width = positions.shape, out.shape[1]
    combine_kernel[(num_tokens, triton.cdiv(width, COLUMNS_PER_PROGRAM))](
        out,
        rows,
        positions,
        None if weights is None else weights.contiguous(),
        WEIGHTED=weights is not None,
        TOP_K=top_k,
        WIDTH=width,
        COLUMNS=COLUMNS_PER_PROGRAM,
        enable_fp_fusion=False,
    )
