"""Low-rank noise for GPUs. It also runs on a CPU under `TRITON_INTERPRET=1`.

A launch depends only on the number of rows, and reads each token's member from a
tensor. So one CUDA graph serves any mix of members and the base.
"""

import torch
import triton
import triton.language as tl

from vllm.perturb.kernels import sign_twins
from vllm.perturb.kernels.segments import Segment
from vllm.perturb.kernels.triton_kernels import (
    FORMATS,
    _as_bits,
    _as_float,
    _narrow,
    _widen,
)

OPTIONS = {"num_warps": 4}
# The interpreter pays for each program, whatever its size.
ITEMS_PER_PROGRAM = 256 if triton.knobs.runtime.interpret else 1
GROUPS_PER_STEP = 4 if triton.knobs.runtime.interpret else 8

_GROUP = tl.constexpr(sign_twins.GROUP)
_FIRST_STREAM = tl.constexpr(sign_twins.FIRST_STREAM)
_GOLDEN = tl.constexpr(sign_twins.GOLDEN)
_SEGMENT_FIELDS = tl.constexpr(len(Segment._fields))


@triton.jit
def _is_negative(
    seed: tl.tensor,
    name: tl.tensor,
    stream: tl.tensor,
    first_group: tl.tensor,
    GROUPS: tl.constexpr,
) -> tl.tensor:
    """For each item, a row of the signs of `GROUPS` groups."""
    group = (first_group[:, None] + tl.arange(0, GROUPS)[None, :]).to(tl.uint32)
    zero = tl.zeros_like(group)
    a, b, c, d = tl.philox(
        seed[:, None],
        group,
        zero + (stream + _FIRST_STREAM).to(tl.uint32)[:, None],
        zero + name.to(tl.uint32)[:, None],
        zero + (name >> 32).to(tl.uint32)[:, None],
        10,
    )
    words = tl.join(tl.join(a, c), tl.join(b, d))
    words = tl.reshape(words, [group.shape[0], GROUPS * 4])
    bits = words[:, :, None] >> tl.arange(0, 32).to(tl.uint32)[None, None, :]
    return tl.reshape(bits & 1, [group.shape[0], GROUPS * _GROUP]) != 0


@triton.jit(do_not_specialize=["name", "side", "index", "count", "num_keys"])
def signs_kernel(
    out: tl.tensor,
    keys: tl.tensor,
    name: tl.tensor,
    side: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    num_keys: tl.tensor,
    ITEMS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    key = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    is_key, zero = key < num_keys, tl.zeros_like(key)
    seed = tl.load(keys + 2 * key, is_key, 0)
    stream = 2 * tl.load(keys + 2 * key + 1, is_key, 0) + side
    group = zero + index // _GROUP + tl.program_id(1) * GROUPS
    negative = _is_negative(seed, zero + name, stream, group, GROUPS)
    at = (group * _GROUP - index)[:, None] + tl.arange(0, GROUPS * _GROUP)[None, :]
    inside = is_key[:, None] & (at >= 0) & (at < count)
    tl.store(out + key[:, None] * count + at, tl.where(negative, -1.0, 1.0), inside)


@triton.jit
def _dithered(
    total: tl.tensor, before: tl.tensor, places: tl.tensor, DROPPED: tl.constexpr
) -> tl.tensor:
    words = (_as_bits(before).to(tl.uint32) + places) * _GOLDEN
    bits = _as_bits(total) + (words >> (32 - DROPPED)).to(tl.int32)
    return _as_float(bits >> DROPPED << DROPPED)


@triton.jit(do_not_specialize=["num_rows"])
def members_kernel(
    y: tl.tensor,
    x: tl.tensor,
    segments: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    gates: tl.tensor,
    num_rows: tl.tensor,
    y_stride: tl.tensor,
    x_stride: tl.tensor,
    num_experts: tl.tensor,
    num_segments: tl.tensor,
    rows_per_token: tl.tensor,
    rows_per_input: tl.tensor,
    FORMAT: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    ITEMS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """An item is one segment of one row."""
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    row = item // num_segments
    is_live = row < num_rows
    token = tokens + row // rows_per_token * 2
    scale = _as_float(tl.load(token + 1, is_live, 0).to(tl.int32))
    is_live &= scale != 0
    place = item % num_segments
    if experts is not None:
        expert = tl.load(experts + row, is_live, -1)
        is_live &= (expert >= 0) & (expert < num_experts)
        place += expert * num_segments
    if gates is not None:
        scale *= tl.load(gates + row, is_live, 0.0)
    segment = segments + place * _SEGMENT_FIELDS
    seed, name = tl.load(token, is_live, 0), tl.load(segment, is_live, 0)
    side = tl.load(segment + 1, is_live, 0)
    lanes = tl.arange(0, GROUPS * _GROUP)[None, :]
    components = tl.arange(0, PADDED_RANK)[None, :]

    # The input's product with each component's signs. An idle item has a count of 0.
    start = x + (row // rows_per_input).to(tl.int64) * x_stride
    start += tl.load(segment + 2, is_live, 0)
    count = tl.load(segment + 3, is_live, 0).to(tl.int32)
    index = tl.load(segment + 4, is_live, 0)
    skipped = (index % _GROUP).to(tl.int32)
    dots = tl.zeros([ITEMS, PADDED_RANK], tl.float32)
    end = tl.max(skipped + count)
    done = tl.zeros_like(end)
    while done < end:
        at = (done - skipped)[:, None] + lanes
        inside = (at >= 0) & (at < count[:, None])
        values = _widen(tl.load(start[:, None] + at, inside, 0), FORMAT)
        group = (index + done) // _GROUP
        for j in range(RANK):
            negative = _is_negative(seed, name, 2 * j + 1 - side, group, GROUPS)
            dot = tl.sum(tl.where(negative, -values, values), 1)
            dots += tl.where(components == j, dot[:, None], 0.0)
        done += GROUPS * _GROUP
    dots *= scale[:, None]

    start = y + row.to(tl.int64) * y_stride + tl.load(segment + 5, is_live, 0)
    count = tl.load(segment + 6, is_live, 0).to(tl.int32)
    index = tl.load(segment + 7, is_live, 0)
    skipped = (index % _GROUP).to(tl.int32)
    end = tl.max(skipped + count)
    done = tl.zeros_like(end)
    while done < end:
        at = (done - skipped)[:, None] + lanes
        inside = (at >= 0) & (at < count[:, None])
        before = _widen(tl.load(start[:, None] + at, inside, 0), FORMAT)
        total = before
        group = (index + done) // _GROUP
        for j in range(RANK):
            negative = _is_negative(seed, name, 2 * j + side, group, GROUPS)
            step = tl.sum(tl.where(components == j, dots, 0.0), 1)[:, None]
            total += tl.where(negative, -step, step)
        # Rounding a GPU's NaN by hand would carry into the sign and give a zero.
        is_number = total == total
        if FORMAT != "fp32":
            places = (seed + name + index).to(tl.uint32)[:, None] + at.to(tl.uint32)
            total = _dithered(total, before, places, 16 if FORMAT == "bf16" else 13)
        stored = tl.where(is_number, _narrow(total, FORMAT), -1)
        tl.store(start[:, None] + at, stored, inside)
        done += GROUPS * _GROUP


def signs(
    keys: torch.Tensor, name: int, side: int, index: int, count: int
) -> torch.Tensor:
    out = keys.new_empty((len(keys), count), dtype=torch.float32)
    span = index % sign_twins.GROUP + count
    grid = (
        triton.cdiv(len(keys), ITEMS_PER_PROGRAM),
        triton.cdiv(span, GROUPS_PER_STEP * sign_twins.GROUP),
    )
    signs_kernel[grid](
        out,
        keys,
        name,
        side,
        index,
        count,
        len(keys),
        ITEMS_PER_PROGRAM,
        GROUPS_PER_STEP,
        **OPTIONS,
    )
    return out


def add_members(
    y: torch.Tensor,
    x: torch.Tensor,
    segments: torch.Tensor,
    tokens: torch.Tensor,
    rank: int,
    experts: torch.Tensor | None,
    gates: torch.Tensor | None,
) -> None:
    name, integers = FORMATS[y.dtype]
    num_experts, num_segments, _ = segments.shape
    members_kernel[(triton.cdiv(len(y) * num_segments, ITEMS_PER_PROGRAM),)](
        y.view(integers),
        x.view(integers),
        segments,
        tokens,
        experts,
        gates,
        len(y),
        y.stride(0),
        x.stride(0),
        num_experts,
        num_segments,
        len(y) // len(tokens),
        len(y) // len(x),
        name,
        rank,
        triton.next_power_of_2(rank),
        ITEMS_PER_PROGRAM,
        GROUPS_PER_STEP,
        **OPTIONS,
    )
