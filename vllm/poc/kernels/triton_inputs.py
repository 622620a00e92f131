"""What a step feeds to the model, in Triton.

One launch makes the inputs of all tokens, and one more for each MoE gate makes its
logits.
"""

import torch
import triton
import triton.language as tl

from vllm.poc.chain import Salt
from vllm.poc.kernels.triton_math import OPTIONS, mix, narrow, normal_pair, step_seed
from vllm.poc.tables import KEEP_LOGITS, Fed, Seed

_PAIRS = tl.constexpr(512)
_KEEP_LOGITS = tl.constexpr(KEEP_LOGITS)
_NUM_COLUMNS = tl.constexpr(len(Fed))
_SLOT, _STEP, _POSITION = (tl.constexpr(column.value) for column in Fed)
_BASE, _TOKEN, _, _REST = (tl.constexpr(column.value) for column in Seed)
_INPUT_SALT, _TOKEN_SALT = (
    tl.constexpr(Salt.INPUT.value),
    tl.constexpr(Salt.TOKEN.value),
)


@triton.jit
def _fill_row(
    out: tl.tensor, seed: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr
) -> None:
    half: tl.constexpr = (WIDTH + 1) // 2
    for first in range(0, half, _PAIRS):
        low = first + tl.arange(0, _PAIRS)
        cos, sin = normal_pair(low, half + low, seed)
        cos = narrow(tl.where(real, cos, 0.0), out.dtype.element_ty)
        sin = narrow(tl.where(real, sin, 0.0), out.dtype.element_ty)
        tl.store(out + low, cos, low < half)
        tl.store(out + half + low, sin, half + low < WIDTH)


@triton.jit
def feed_kernel(
    embeddings: tl.tensor,
    token_ids: tl.tensor,
    routes: tl.tensor,
    rows: tl.tensor,
    points: tl.tensor,
    seeds: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    NUM_SEEDS: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_GATES: tl.constexpr,
    GATE_LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(rows + row * _NUM_COLUMNS + _SLOT)
    step = tl.load(rows + row * _NUM_COLUMNS + _STEP)
    own_seeds = seeds + tl.maximum(slot, 0) * NUM_SEEDS
    base, previous = tl.load(own_seeds + _BASE), tl.load(points + row)

    if embeddings is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if (step > 0) | (slot < 0):
            seed = step_seed(base, previous, step, _INPUT_SALT)
            _fill_row(embeddings + row * WIDTH, seed, slot >= 0, WIDTH)
    if token_ids is not None:
        position = tl.load(rows + row * _NUM_COLUMNS + _POSITION)
        chained = step_seed(base, previous, step, _TOKEN_SALT)
        hashed = mix(
            tl.where(step > 0, 0, position),
            tl.where(step > 0, chained, tl.load(own_seeds + _TOKEN).to(tl.uint32)),
        )
        tl.store(
            token_ids + row, tl.where(slot < 0, 0, hashed.to(tl.int64) % VOCAB_SIZE)
        )
    if routes is not None:
        gates = tl.arange(0, GATE_LANES)
        gate_seeds = tl.load(own_seeds + _REST + gates, gates < NUM_GATES, 0)
        hashes = tl.where(step < 0, _KEEP_LOGITS, mix(step, gate_seeds).to(tl.int64))
        tl.store(routes + row * NUM_GATES + gates, hashes, gates < NUM_GATES)


# Each gate's hashes are a column of one table, so their address and stride vary.
# Specialising on those would compile the kernel several times.
@triton.jit(do_not_specialize=["stride"], do_not_specialize_on_alignment=["hashes"])
def route_kernel(
    out: tl.tensor,
    logits: tl.tensor,
    hashes: tl.tensor,
    stride: tl.tensor,
    NUM_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    hashed = tl.load(hashes + row * stride)
    columns = tl.arange(0, LANES)
    first = (hashed.to(tl.uint32) % WIDTH).to(tl.int32)
    ranks = (columns + WIDTH - first) % WIDTH
    seeded = tl.where(ranks < TOP_K, 100 + TOP_K - ranks, -10_000).to(tl.float32)
    own = tl.load(logits + row * NUM_COLUMNS + columns, columns < NUM_COLUMNS)
    keeps = (hashed == _KEEP_LOGITS) | (columns >= WIDTH)
    result = narrow(tl.where(keeps, own.to(tl.float32), seeded), out.dtype.element_ty)
    tl.store(out + row * NUM_COLUMNS + columns, result, columns < NUM_COLUMNS)


def feed(
    embeddings: torch.Tensor | None,
    token_ids: torch.Tensor | None,
    routes: torch.Tensor | None,
    rows: torch.Tensor,
    points: torch.Tensor,
    seeds: torch.Tensor,
    vocab_size: int,
) -> None:
    width = 0 if embeddings is None else embeddings.shape[1]
    num_gates = 1 if routes is None else routes.shape[1]
    feed_kernel[(rows.shape[0],)](
        *(embeddings, token_ids, routes, rows, points, seeds),
        *(vocab_size, seeds.shape[1], width),
        *(num_gates, triton.next_power_of_2(num_gates)),
        **OPTIONS,
    )


def route(
    out: torch.Tensor,
    logits: torch.Tensor,
    hashes: torch.Tensor,
    width: int,
    top_k: int,
) -> None:
    num_rows, num_columns = logits.shape
    route_kernel[(num_rows,)](
        *(out, logits, hashes, hashes.stride(0)),
        *(num_columns, width, top_k, triton.next_power_of_2(num_columns)),
        **OPTIONS,
    )
