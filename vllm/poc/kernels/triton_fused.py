"""The reflection together with the add that follows it, in Triton.

A program holds one token's states in registers, as a tuple of pieces, so it reads and
writes each of them once. It loads them all first, so that their waits overlap and it
can work in place.
"""

# Triton takes no annotation on a tuple that grows.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl

from vllm.poc.kernels.triton_math import (
    OPTIONS,
    PIECE,
    load_piece,
    narrow,
    ordered_sum,
    rounded,
)

# More would spill from the registers.
_VALUES_PER_THREAD = 160


def options(num_values: int) -> dict[str, int]:
    """For a program that holds so many values. A piece fills at most 8 warps."""
    num_warps = triton.next_power_of_2(triton.cdiv(num_values, 32 * _VALUES_PER_THREAD))
    return OPTIONS | {"num_warps": min(num_warps, 8)}


@triton.jit
def _load(row: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    pieces = ()
    for start in tl.static_range(0, WIDTH, PIECE):
        pieces += (load_piece(row, start, WIDTH),)
    return pieces


@triton.jit
def _reflected(pieces: tl.tuple, v: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    dtype: tl.constexpr = v.dtype.element_ty
    sums = tl.zeros([PIECE], tl.float32)
    for index in tl.static_range(len(pieces)):
        sums += rounded(pieces[index] * load_piece(v, index * PIECE, WIDTH), dtype)
    twice = rounded(2.0 * rounded(ordered_sum(sums), dtype), dtype)
    reflected = ()
    for index in tl.static_range(len(pieces)):
        along = rounded(twice * load_piece(v, index * PIECE, WIDTH), dtype)
        reflected += (rounded(pieces[index] - along, dtype),)
    return reflected


@triton.jit
def _store(row: tl.tensor, start: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = start + tl.arange(0, PIECE)
    tl.store(row + columns, narrow(x, row.dtype.element_ty), columns < WIDTH)


@triton.jit
def add_kernel(
    total: tl.tensor,
    normed: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    v: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * WIDTH
    first, second = _load(x + row, WIDTH), _load(residual + row, WIDTH)
    first, second = _reflected(first, v, WIDTH), _reflected(second, v, WIDTH)
    squares, pieces = tl.zeros([PIECE], tl.float32), ()
    for index in tl.static_range(len(first)):
        piece = rounded(first[index] + second[index], x.dtype.element_ty)
        _store(total + row, index * PIECE, piece, WIDTH)
        squares += piece * piece
        pieces += (piece,)
    if weight is not None:
        mean = tl.div_rn(ordered_sum(squares), 1.0 * WIDTH)
        scale = tl.div_rn(1.0, tl.sqrt_rn(mean + eps))
        for index in tl.static_range(len(pieces)):
            weights = load_piece(weight, index * PIECE, WIDTH)
            _store(normed + row, index * PIECE, pieces[index] * scale * weights, WIDTH)


@triton.jit
def mix_kernel(
    x: tl.tensor,
    streams: tl.tensor,
    v: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    streams += token * COUNT * WIDTH
    added, loaded = _load(x + token * WIDTH, WIDTH), ()
    for i in tl.static_range(COUNT):
        loaded += (_load(streams + i * WIDTH, WIDTH),)
    added, old = _reflected(added, v, WIDTH), ()
    for i in tl.static_range(COUNT):
        old += (_reflected(loaded[i], v, WIDTH),)
    for j in tl.static_range(COUNT):
        share, shares = tl.load(post + token * COUNT + j), ()
        for i in tl.static_range(COUNT):
            shares += (tl.load(comb + (token * COUNT + i) * COUNT + j),)
        for index in tl.static_range(len(added)):
            piece = share * added[index]
            for i in tl.static_range(COUNT):
                piece += shares[i] * old[i][index]
            _store(streams + j * WIDTH, index * PIECE, piece, WIDTH)


def reflect_add(
    total: torch.Tensor,
    normed: torch.Tensor | None,
    x: torch.Tensor,
    residual: torch.Tensor,
    v: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
) -> None:
    given = total, normed, x, residual, v, weight, eps, len(v)
    add_kernel[(len(x),)](*given, **options(2 * len(v)))


def reflect_mix(
    x: torch.Tensor,
    streams: torch.Tensor,
    v: torch.Tensor,
    post: torch.Tensor,
    comb: torch.Tensor,
) -> None:
    _, count, width = streams.shape
    given = x, streams, v, post, comb, width, count
    mix_kernel[(len(x),)](*given, **options((count + 1) * width))
