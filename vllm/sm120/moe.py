"""A MoE layer: sort by expert, two grouped GEMMs around the activation, and sum."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from vllm.sm120 import ops, routing


class Quantized(NamedTuple):
    values: Tensor
    scales: Tensor


def run_experts(
    out: Tensor,
    x: Quantized,
    up: Quantized,
    down: Quantized,
    topk_ids: Tensor,
    topk_weights: Tensor | None,
    expert_map: Tensor | None,
    activate: Callable[[Tensor], tuple[Tensor, Tensor]],
    scratch: Tensor,
) -> None:
    """`activate` also quantises. `scratch` takes each GEMM's result in turn."""
    (num_experts, up_width, width), num_tokens = up.values.shape, len(topk_ids)
    num_slots = topk_ids.numel()
    if (
        not out.shape == x.values.shape == (num_tokens, width)
        or x.scales.shape != (num_tokens, width // ops.BLOCK)
        or (topk_weights is not None and topk_weights.shape != topk_ids.shape)
    ):
        raise ValueError(
            f"the activations, their scales, the routing and the output must describe "
            f"{num_tokens} tokens of width {width}"
        )
    if not (out.is_contiguous() and scratch.is_contiguous()):
        raise ValueError("out and scratch must be contiguous")
    if scratch.numel() < (needed := num_slots * max(up_width, width)):
        raise ValueError(f"scratch needs {needed} elements, not {scratch.numel()}")
    if not num_slots:
        return

    positions, offsets = routing.route(topk_ids, expert_map, num_experts)
    guess = num_slots // (num_experts if expert_map is None else len(expert_map))

    def multiply(a: tuple[Tensor, Tensor], b: Quantized, n: int) -> Tensor:
        rows = scratch.view(-1)[: num_slots * n].view(num_slots, n)
        ops.grouped_scaled_mm(rows, a[0], b.values, a[1], b.scales, offsets, guess)
        return rows

    hidden = multiply(routing.permute(*x, positions), up, up_width)
    rows = multiply(activate(hidden), down, width)
    routing.combine(out, rows, positions, topk_weights)
