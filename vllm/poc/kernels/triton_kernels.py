"""The kernels for GPUs. They also run on a CPU under `TRITON_INTERPRET=1`."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from vllm.poc.kernels.triton_fused import reflect_add as reflect_add
from vllm.poc.kernels.triton_fused import reflect_mix as reflect_mix
from vllm.poc.kernels.triton_heads import project as project
from vllm.poc.kernels.triton_heads import score as score
from vllm.poc.kernels.triton_inputs import feed as feed
from vllm.poc.kernels.triton_inputs import route as route
from vllm.poc.kernels.triton_math import (
    OPTIONS,
    PIECE,
    load_piece,
    narrow,
    normal_pair,
    ordered_sum,
    rounded,
)
from vllm.poc.spans import Span, row_spans

NORMAL_OPTIONS = OPTIONS
# One warp per row keeps the sum out of shared memory.
REFLECT_OPTIONS = OPTIONS | {"num_warps": 1}
PAIRS_PER_PROGRAM = 1024


# Specialising on the count would compile again in the middle of a round.
@triton.jit(do_not_specialize=["programs_per_span"])
def normal_kernel(
    out: tl.tensor, spans: tl.tensor, programs_per_span: tl.tensor, PAIRS: tl.constexpr
) -> None:
    span = spans + tl.program_id(0) // programs_per_span * 5
    seed = tl.load(span).to(tl.uint32)
    num_pairs = (tl.load(span + 1) + 1) // 2
    begin = tl.load(span + 2)
    end = tl.load(span + 3)
    origin = out + (tl.load(span + 4) - begin)

    # Pair j gives elements j and num_pairs + j, so a chunk may need few of the pairs.
    first = (tl.program_id(0) % programs_per_span).to(tl.int64) * PAIRS
    has_cos = (first < end) & (begin < first + PAIRS)
    has_sin = (num_pairs + first < end) & (begin < num_pairs + first + PAIRS)
    if (first < num_pairs) & (has_cos | has_sin):
        low = first + tl.arange(0, PAIRS)
        high = num_pairs + low
        cos, sin = normal_pair(low, high, seed)
        cos, sin = narrow(cos, out.dtype.element_ty), narrow(sin, out.dtype.element_ty)
        tl.store(origin + low, cos, (low < num_pairs) & (begin <= low) & (low < end))
        tl.store(origin + high, sin, (begin <= high) & (high < end))


@triton.jit
def reflect_kernel(
    out: tl.tensor, x: tl.tensor, v: tl.tensor, WIDTH: tl.constexpr
) -> None:
    dtype: tl.constexpr = x.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * WIDTH

    sums = tl.zeros([PIECE], tl.float32)
    for start in tl.static_range(0, WIDTH, PIECE):
        products = load_piece(x + row, start, WIDTH) * load_piece(v, start, WIDTH)
        sums += rounded(products, dtype)
    twice = rounded(2.0 * rounded(ordered_sum(sums), dtype), dtype)

    for start in tl.static_range(0, WIDTH, PIECE):
        along = rounded(twice * load_piece(v, start, WIDTH), dtype)
        reflected = narrow(load_piece(x + row, start, WIDTH) - along, dtype)
        columns = start + tl.arange(0, PIECE)
        tl.store(out + row + columns, reflected, columns < WIDTH)


def _fill(out: torch.Tensor, table: torch.Tensor, longest: int) -> None:
    programs = triton.cdiv(longest, 2 * PAIRS_PER_PROGRAM)
    normal_kernel[(len(table) * programs,)](
        out, table, programs, PAIRS_PER_PROGRAM, **NORMAL_OPTIONS
    )


def fill_normal(out: torch.Tensor, spans: Sequence[Span]) -> None:
    # Pinned memory lets the copy queue up behind the last step without a wait.
    table = torch.tensor(spans, dtype=torch.int64, pin_memory=out.is_cuda)
    longest = max(span.length for span in spans)
    _fill(out, table.to(out.device, non_blocking=True), longest)


def fill_rows(out: torch.Tensor, rows: torch.Tensor, seeds: torch.Tensor) -> None:
    _fill(out, row_spans(rows, seeds, out.shape[1]), out.shape[1])


def reflect(out: torch.Tensor, x: torch.Tensor, v: torch.Tensor) -> None:
    reflect_kernel[(x.numel() // len(v),)](out, x, v, len(v), **REFLECT_OPTIONS)
