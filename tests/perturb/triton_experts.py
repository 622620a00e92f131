"""Upstream's Triton experts on a CPU. They need TRITON_INTERPRET=1."""

import torch

from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import unquantized


# An operator, so that a tape records it as the one kernel that it stands for.
@torch.library.custom_op("tests::align", mutates_args=["slots", "experts", "total"])
def _align(
    topk_ids: torch.Tensor,
    num_experts: int,
    block_size: int,
    slots: torch.Tensor,
    experts: torch.Tensor,
    total: torch.Tensor,
) -> None:
    """For a CUDA kernel: each expert's slots together, padded to whole blocks."""
    slots.fill_(topk_ids.numel())
    at = 0
    for expert in range(num_experts):
        for block in torch.where(topk_ids.flatten() == expert)[0].split(block_size):
            if len(block):
                slots[at : at + len(block)], experts[at // block_size] = block, expert
                at += block_size
    total.fill_(at)


def install(assign=setattr):
    assign(unquantized, "cpu_experts", lambda: TritonExperts)
    assign(ops, "moe_align_block_size", lambda *args: _align(*args[:6]))
    assign(ops, "moe_sum", lambda x, out, *_: torch.sum(x, 1, out=out))
