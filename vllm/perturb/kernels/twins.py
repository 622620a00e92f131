"""The noise in plain torch, which defines the kernels' results to the bit.

Users hold seeds for it, so no step or constant here may ever change. It takes only
operations that IEEE 754 rounds exactly: libraries' logarithms and sines differ.
Unsigned 32-bit words are held in int64, whose products wrap harmlessly.
"""

import math

import torch

from vllm.fork.philox import philox
from vllm.perturb.kernels.blocks import FP8_MAX, GROUP, Block, Layout, Noise

_ROOT_HALF_BITS = 0x3F3504F3


def _radius(word: torch.Tensor) -> torch.Tensor:
    """sqrt(-ln u), where u = (word >> 11 | 1) / 2**21 = m * 2**e with m near 1."""
    bits = (word >> 11 | 1).float().view(torch.int32) - _ROOT_HALF_BITS
    m = ((bits & 0x7FFFFF) + _ROOT_HALF_BITS).view(torch.float32)
    s = (m - 1) / (m + 1)
    y = s * s
    series = 2 + y * (2 / 3 + y * (2 / 5))
    square = (21 - (bits >> 23)).float() * 0.6931471805599453 - s * series
    # Torch's float32 root is not always the nearest one.
    return square.double().sqrt().float()


def normal(seed: int, name: int, index: torch.Tensor) -> torch.Tensor:
    """The float32 normals at these indices of a flattened checkpoint tensor.

    Each word gives two by Box-Muller: 20 bits for the radius, 10 for an angle h + pi/4
    in the first quadrant, and a sign for each.
    """
    words = torch.stack(philox(seed, index // GROUP, name), -1)
    word = words.gather(-1, (index % GROUP // 2).unsqueeze(-1)).squeeze(-1)
    h = ((word & 0xFFC).float() - 2046) * (math.pi / 8192)
    y = h * h
    sin = h * (1 - y * (1 / 6 - y * (1 / 120)))
    cos = 1 - y * (1 / 2 - y * (1 / 24 - y * (1 / 720)))
    size = _radius(word) * torch.where(index % 2 == 0, cos - sin, cos + sin)
    return torch.where(word >> index % 2 & 1 == 0, size, -size)


def _grid(block: Block, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    rows = torch.arange(block.rows, device=device).unsqueeze(-1)
    return rows, torch.arange(block.cols, device=device)


def in_stored_units(layout: Layout, block: Block, delta: torch.Tensor) -> torch.Tensor:
    """A block's `delta`, divided by its scales if it is FP8."""
    if layout.spec[1] != torch.float8_e4m3fn:
        return delta
    scales = layout.scales[block.scale_index(*_grid(block, delta.device))]
    return torch.where(scales == 0, 0, delta / scales)


def add(
    out: torch.Tensor,
    base: torch.Tensor,
    layout: Layout,
    block: Block,
    delta: torch.Tensor,
) -> torch.Tensor:
    """Add a block's `delta`, in real units, with one rounding. Counts the changes."""
    before = block.view(base).float()
    total = before + in_stored_units(layout, block, delta)
    if out.dtype == torch.float8_e4m3fn:
        total.clamp_(-FP8_MAX, FP8_MAX)
    after = total.to(out.dtype)
    num_changed = (after.float() != before).count_nonzero()
    block.view(out).copy_(after)
    return num_changed


def perturb(
    out: torch.Tensor, base: torch.Tensor, layout: Layout, noise: Noise
) -> None:
    for block in layout.blocks:
        rows, cols = _grid(block, out.device)
        index = block.index + rows * block.index_stride + cols
        delta = torch.zeros_like(index, dtype=torch.float32)
        for (seed, _), sigma in zip(noise.steps, noise.sigmas, strict=True):
            delta += sigma * normal(seed, block.name, index)
        noise.num_changed += add(out, base, layout, block, delta)
