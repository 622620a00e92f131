"""Plain torch that defines the kernels' results, up to the order of float32 sums."""

from itertools import pairwise

import torch
from torch import Tensor

from vllm.sm120.ops import BLOCK, FP8


def scaled_mm(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, out_dtype: torch.dtype
) -> Tensor:
    (m, k), n = a.shape, len(b)
    a_scales = a_scales.expand(m, k // BLOCK)
    b_scales = b_scales.expand(-(-n // BLOCK), k // BLOCK)
    b_scales = b_scales.repeat_interleave(BLOCK, 0)[:n]
    out = torch.zeros(m, n, dtype=torch.float32, device=a.device)
    for index in range(k // BLOCK):
        block = slice(index * BLOCK, (index + 1) * BLOCK)
        # The dot products are exact in float64, so like the kernels, the twin gives a
        # row the same bits in any batch.
        dots = (a[:, block].double() @ b[:, block].double().T).float()
        out += dots * (a_scales[:, index, None] * b_scales[:, index])
    return out.to(out_dtype)


def grouped_scaled_mm(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    offsets: Tensor,
) -> None:
    a_scales, b_scales = a_scales.expand(len(a), -1), b_scales.expand(len(b), -1, -1)
    for group, bounds in enumerate(pairwise(offsets.tolist())):
        rows = slice(*bounds)
        out[rows] = scaled_mm(
            a[rows], b[group], a_scales[rows], b_scales[group], out.dtype
        )


def route(
    topk_ids: Tensor, expert_map: Tensor | None, num_experts: int
) -> tuple[Tensor, Tensor]:
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.where(known, expert_map[ids * known].long(), -1)
    ids = torch.where((ids >= 0) & (ids < num_experts), ids, num_experts)
    positions = torch.where(ids < num_experts, ids.argsort(stable=True).argsort(), -1)
    offsets = (ids < torch.arange(num_experts + 1, device=ids.device)[:, None]).sum(1)
    return positions.view_as(topk_ids).int(), offsets.int()


def permute(x: Tensor, scales: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    live = positions >= 0
    tokens = torch.zeros(positions.numel(), dtype=torch.long, device=x.device)
    tokens[positions[live]] = live.nonzero()[:, 0]
    return x.view(torch.uint8)[tokens].view(FP8), scales[tokens]


def combine(
    out: Tensor, rows: Tensor, positions: Tensor, weights: Tensor | None
) -> None:
    total = torch.zeros_like(out, dtype=torch.float32)
    for slot, position in enumerate(positions.T):
        term = rows[position].float()
        if weights is not None:
            term = term * weights[:, slot, None].float()
        total += torch.where(position[:, None] >= 0, term, 0)
    out.copy_(total)
