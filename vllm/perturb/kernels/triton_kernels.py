"""The kernel for GPUs. It also runs on a CPU under `TRITON_INTERPRET=1`.

Weights pass as integers and are rounded by hand, since not every card converts to FP8.
"""

import torch
import triton
import triton.language as tl

from vllm.perturb.kernels.blocks import Block, Layout, Noise

# A fused multiply-add would skip one of the twin's roundings.
OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}
# The interpreter pays for each program, whatever its size.
GROUPS_PER_PROGRAM = 4096 if triton.knobs.runtime.interpret else 256
FORMATS = {
    torch.float32: ("fp32", torch.int32),
    torch.float16: ("fp16", torch.int16),
    torch.bfloat16: ("bf16", torch.int16),
    torch.float8_e4m3fn: ("fp8", torch.int8),
}

_BLOCK_FIELDS = tl.constexpr(len(Block._fields))


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _widen(stored: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "fp32":
        x = _as_float(stored)
    elif FORMAT == "fp16":
        x = stored.to(tl.float16, bitcast=True).to(tl.float32)
    elif FORMAT == "bf16":
        x = _as_float(stored.to(tl.int32) << 16)
    else:  # E4M3 is float16 times 256, with fewer bits.
        half = ((stored.to(tl.int32) << 7) & 0xBF80).to(tl.int16)
        x = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return x


@triton.jit
def _narrow(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """To nearest even, and clamped in FP8."""
    bits = _as_bits(x)
    if FORMAT == "fp32":
        stored = bits
    elif FORMAT == "fp16":
        stored = x.to(tl.float16).to(tl.int16, bitcast=True)
    elif FORMAT == "bf16":
        stored = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    else:
        size = tl.minimum(tl.abs(x), 448.0)
        wide = _as_bits(size)
        normal = ((wide + 0x7FFFF + ((wide >> 20) & 1)) >> 20) - (120 << 3)
        # Beside 2**14, a float32 counts in the subnormals' steps of 2**-9.
        subnormal = _as_bits(size + 16384.0) & 0xF
        code = tl.where(size < 0.015625, subnormal, normal)
        stored = (code | ((bits >> 24) & 0x80)).to(tl.int8)
    return stored


@triton.jit
def _pair(word: tl.tensor) -> tuple:
    bits = _as_bits(((word >> 11) | 1).to(tl.float32)) - 0x3F3504F3
    m = _as_float((bits & 0x7FFFFF) + 0x3F3504F3)
    s = tl.div_rn(m - 1.0, m + 1.0)
    y = s * s
    series = 2.0 + y * (2 / 3 + y * (2 / 5))
    r = tl.sqrt_rn((21 - (bits >> 23)).to(tl.float32) * 0.6931471805599453 - s * series)

    signed = word.to(tl.int32, bitcast=True)
    h = ((signed & 0xFFC).to(tl.float32) - 2046.0) * (3.141592653589793 / 8192)
    y = h * h
    sin = h * (1.0 - y * (1 / 6 - y * (1 / 120)))
    cos = 1.0 - y * (1 / 2 - y * (1 / 24 - y * (1 / 720)))
    even = _as_bits(r * (cos - sin)) ^ (signed << 31)
    odd = _as_bits(r * (cos + sin)) ^ (signed >> 1 << 31)
    return _as_float(even), _as_float(odd)


@triton.jit
def _noise(
    group: tl.tensor,
    name: tl.tensor,
    seeds: tl.tensor,
    sigmas: tl.tensor,
    num_terms: tl.tensor,
) -> tl.tensor:
    """The terms' sum, in a row of eight for each group."""
    low, high = group.to(tl.uint32), (group >> 32).to(tl.uint32)
    zero = tl.zeros_like(low)
    name_low, name_high = zero + name.to(tl.uint32), zero + (name >> 32).to(tl.uint32)
    total = tl.zeros([group.shape[0], 8], tl.float32)
    term = 0
    while term < num_terms:
        seed = tl.load(seeds + term)
        a, b, c, d = tl.philox(seed, low, high, name_low, name_high, 10)
        even, odd = _pair(tl.join(tl.join(a, c), tl.join(b, d)))
        total += tl.load(sigmas + term) * tl.reshape(tl.join(even, odd), total.shape)
        term += 1
    return total


@triton.jit
def _scale_index(block: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    down = (tl.load(block + 10) + row * tl.load(block + 11)) >> tl.load(block + 13)
    across = (tl.load(block + 12) + col) >> tl.load(block + 14)
    return tl.load(block + 8) + down * tl.load(block + 9) + across


# Specialising on the counts would compile again for each weight and list.
@triton.jit(do_not_specialize=["num_terms", "programs_per_block"])
def perturb_kernel(
    out: tl.tensor,
    base: tl.tensor,
    blocks: tl.tensor,
    scales: tl.tensor,
    seeds: tl.tensor,
    sigmas: tl.tensor,
    num_changed: tl.tensor,
    num_terms: tl.tensor,
    programs_per_block: tl.tensor,
    FORMAT: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    block = blocks + tl.program_id(0) // programs_per_block * _BLOCK_FIELDS
    rows, cols = tl.load(block), tl.load(block + 1)
    groups_per_row = ((cols + 14) // 8).to(tl.int32)
    first = tl.program_id(0) % programs_per_block * GROUPS
    if first < rows * groups_per_row:
        slot = first + tl.arange(0, GROUPS)
        row = (slot // groups_per_row).to(tl.int64)
        row_index = tl.load(block + 6) + row * tl.load(block + 7)
        group = (row_index >> 3) + slot % groups_per_row
        delta = _noise(group, tl.load(block + 5), seeds, sigmas, num_terms)

        col = (group * 8 - row_index)[:, None] + tl.arange(0, 8)[None, :]
        down = row[:, None]
        inside = (down < rows) & (col >= 0) & (col < cols)
        at = tl.load(block + 2) + down * tl.load(block + 3) + col * tl.load(block + 4)
        if FORMAT == "fp8":
            scale = tl.load(scales + _scale_index(block, down, col), inside, 0.0)
            is_zero = scale == 0
            delta = tl.where(
                is_zero, 0.0, tl.div_rn(delta, tl.where(is_zero, 1.0, scale))
            )
        before = _widen(tl.load(base + at, inside, 0), FORMAT)
        after = _narrow(before + delta, FORMAT)
        tl.store(out + at, after, inside)
        changed = inside & (_widen(after, FORMAT) != before)
        tl.atomic_add(
            num_changed, tl.sum(changed.to(tl.int32)).to(tl.int64), sem="relaxed"
        )


def perturb(
    out: torch.Tensor, base: torch.Tensor, layout: Layout, noise: Noise
) -> None:
    name, integers = FORMATS[out.dtype]
    programs = triton.cdiv(layout.most_groups, GROUPS_PER_PROGRAM)
    perturb_kernel[(len(layout.blocks) * programs,)](
        out.view(integers),
        base.view(integers),
        layout.table,
        layout.scales,
        noise.seeds,
        noise.sigmas,
        noise.num_changed,
        len(noise.steps),
        programs,
        name,
        GROUPS_PER_PROGRAM,
        **OPTIONS,
    )
