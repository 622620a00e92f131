"""Turn hidden states into vectors or points, with one Triton launch for a scheme.

These kernels take the place of the LM head. A program holds one state in its registers.
"""

import torch
import triton
import triton.language as tl

from vllm.poc import chain
from vllm.poc.kernels.triton_math import OPTIONS, mix, normal_pair, step_seed
from vllm.poc.tables import Scored, Seed

HEAD_OPTIONS = OPTIONS | {"num_warps": 8}
MAX_K_DIM = 64

_K_LANES = tl.constexpr(MAX_K_DIM)
_NUM_POINTS = tl.constexpr(chain.NUM_POINTS)
_NOT_FINITE = tl.constexpr(chain.NOT_FINITE)
_SPHERE_DIM = tl.constexpr(chain.SPHERE_DIM)
_PICK_SALT = tl.constexpr(chain.Salt.PICK.value)
_NUM_COLUMNS = tl.constexpr(len(Scored))
_ROW, _SLOT, _STEP, _CLAIMED = (tl.constexpr(column.value) for column in Scored)
_BASE, _PICK = tl.constexpr(Seed.BASE.value), tl.constexpr(Seed.PICK.value)


@triton.jit
def _divided_by_norm(x: tl.tensor, EPSILON: tl.constexpr) -> tl.tensor:
    return tl.div_rn(x, tl.sqrt_rn(tl.sum(x * x, 0)) + EPSILON)


@triton.jit
def _pick(
    state: tl.tensor,
    seed: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pick `k` dimensions of a state, as `gpu_random.pick` does.

    Returns the normalised state, zeroed outside the pick, and each dimension's place in
    the pick, or -1. Nothing is sorted. The k-th lowest hash is found bit by bit, by
    counting the hashes below a guess; a running count of those then gives their places.
    """
    dimensions = tl.arange(0, LANES)
    real = dimensions < WIDTH
    x = _divided_by_norm(tl.load(state + dimensions, real, 0.0).to(tl.float32), 1e-8)
    hashes = mix(dimensions, seed)
    kth = tl.full([], 0, tl.uint32)
    bit = tl.full([], 1 << 31, tl.uint32)
    for _ in range(32):
        num_below = tl.sum((real & (hashes < (kth | bit))).to(tl.int32), 0)
        kth = tl.where(num_below < k, kth | bit, kth)
        bit = bit >> 1
    below = real & (hashes < kth)
    places = tl.where(below, tl.cumsum(below.to(tl.int32), 0) - 1, -1)
    places = tl.where(real & (hashes == kth), k - 1, places)
    return tl.where(places >= 0, x, 0.0), places


# Specialising on `k` would let a new k_dim compile again in the middle of a round.
@triton.jit(do_not_specialize=["k"])
def project_kernel(
    out: tl.tensor,
    states: tl.tensor,
    seeds: tl.tensor,
    k: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x, places = _pick(states + row * WIDTH, tl.load(seeds + row * k), k, WIDTH, LANES)
    lanes = tl.arange(0, _K_LANES)
    y = tl.zeros([_K_LANES], tl.float32)
    for place in range(k):
        y = tl.where(lanes == place, tl.sum(tl.where(places == place, x, 0.0), 0), y)

    half = (k + 1) // 2
    low = tl.where(lanes < half, lanes, lanes - half)
    for column in range(1, k):
        cos, sin = normal_pair(low, half + low, tl.load(seeds + row * k + column))
        v = _divided_by_norm(
            tl.where(lanes < half, cos, tl.where(lanes < k, sin, 0.0)), 0.0
        )
        y -= 2.0 * tl.sum(y * v, 0) * v
    tl.store(out + row * k + lanes, _divided_by_norm(y, 1e-8), lanes < k)


@triton.jit
def score_kernel(
    tokens: tl.tensor,
    margins: tl.tensor,
    hidden: tl.tensor,
    scored: tl.tensor,
    points: tl.tensor,
    seeds: tl.tensor,
    codebook: tl.tensor,
    NUM_STEPS: tl.constexpr,
    NUM_SEEDS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    entry = scored + tl.program_id(0) * _NUM_COLUMNS
    row, slot = tl.load(entry + _ROW).to(tl.int64), tl.load(entry + _SLOT)
    step, claimed = tl.load(entry + _STEP), tl.load(entry + _CLAIMED)
    base = tl.load(seeds + slot * NUM_SEEDS + _BASE)
    first = tl.load(seeds + slot * NUM_SEEDS + _PICK).to(tl.uint32)
    chained = step_seed(base, tl.load(points + row), step, _PICK_SALT)
    seed = tl.where(step > 0, chained, first)
    x, places = _pick(hidden + row * WIDTH, seed, _SPHERE_DIM, WIDTH, LANES)
    query = _divided_by_norm(x, 1e-8)

    # A NaN anywhere in the query makes every score NaN, and no comparison then holds.
    best, theirs = tl.full([], -2.0, tl.float32), tl.full([], 0.0, tl.float32)
    own = tl.full([], _NOT_FINITE, tl.int32)
    for point in range(_NUM_POINTS):
        weights = tl.load(codebook + point * _SPHERE_DIM + places, places >= 0, 0.0)
        cosine = tl.sum(query * weights, 0)
        own = tl.where(cosine > best, point, own)
        best = tl.where(cosine > best, cosine, best)
        theirs = tl.where(tl.maximum(claimed, 0) == point, cosine, theirs)
    tl.store(tokens + tl.program_id(0), tl.where(claimed < 0, own, claimed))
    tl.store(margins + slot * NUM_STEPS + step, best - theirs)


def project(out: torch.Tensor, states: torch.Tensor, seeds: torch.Tensor) -> None:
    (num_rows, width), k = states.shape, seeds.shape[1]
    if k > MAX_K_DIM:
        raise ValueError(f"k_dim must be {MAX_K_DIM} at most, not {k}")
    project_kernel[(num_rows,)](
        out, states, seeds, k, width, triton.next_power_of_2(width), **HEAD_OPTIONS
    )


def score(
    tokens: torch.Tensor,
    margins: torch.Tensor,
    hidden: torch.Tensor,
    scored: torch.Tensor,
    points: torch.Tensor,
    seeds: torch.Tensor,
    codebook: torch.Tensor,
) -> None:
    width = hidden.shape[1]
    score_kernel[(scored.shape[0],)](
        *(tokens, margins, hidden, scored, points, seeds, codebook),
        *(margins.shape[1], seeds.shape[1], width, triton.next_power_of_2(width)),
        **HEAD_OPTIONS,
    )
