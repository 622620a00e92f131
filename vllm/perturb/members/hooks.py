"""Add each token's member's noise to what a layer computes.

The layers keep their classes, weights and kernels. The noise is added to their outputs
in real units, before any reduction across ranks, so it is not rounded to FP8.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.perturb.errors import Refusal
from vllm.perturb.kernels.segments import Segment, segment_table
from vllm.perturb.kernels.sign_twins import COLUMNS, ROWS
from vllm.perturb.kernels.signs import SignKernels
from vllm.perturb.weights.row_blocks import RowBlock
from vllm.perturb.weights.weight import Weight
from vllm.utils.torch_utils import direct_register_custom_op

IS_ACTIVE, HAS_RUN = FLAGS = range(2)
"""The places in a layer's `flags`, which live on the host."""


def _add_members(
    y: torch.Tensor,
    x: torch.Tensor,
    segments: torch.Tensor,
    tokens: torch.Tensor,
    flags: torch.Tensor,
    rank: int,
    experts: torch.Tensor | None,
    gates: torch.Tensor | None,
) -> None:
    on_host = flags.numpy()
    on_host[HAS_RUN] = True
    # Upstream captures graphs with adapters and without, so the base's hold no kernel.
    if on_host[IS_ACTIVE]:
        y, x = y.view(-1, y.shape[-1]), x.reshape(-1, x.shape[-1])
        tokens = tokens[: len(y if experts is None else experts)]
        kernels = SignKernels.for_device(y.device)
        kernels.add_members(y, x, segments, tokens, rank, experts, gates)


# An op, so that a compiled graph takes that branch anew at each step.
direct_register_custom_op(
    "add_members", _add_members, mutates_args=["y"], fake_impl=lambda *_: None
)


def _segment(row_block: RowBlock, within: int, num_inputs: int) -> Segment:
    block, (first_row, first_col) = row_block.block, row_block.sign_indices()
    out_at, in_at = divmod(within, num_inputs)
    rows, cols = (block.rows, first_row), (block.cols, first_col)
    if block.col_stride == 1 and (block.rows == 1 or block.row_stride == num_inputs):
        return Segment(block.name, ROWS, in_at, *cols, out_at, *rows)
    if block.row_stride == 1 and block.col_stride == num_inputs:
        return Segment(block.name, COLUMNS, in_at, *rows, out_at, *cols)
    raise ValueError(f"{row_block.piece.name} is interleaved as it loads")


@dataclass
class Site:
    """One weight's share of the members' noise."""

    name: str
    segments: torch.Tensor
    widths: tuple[int, int]
    flags: torch.Tensor
    rank: int

    @classmethod
    def of(cls, weight: Weight, flags: torch.Tensor, rank: int) -> "Site":
        assert weight.layout is not None
        name, (num_outputs, num_inputs) = min(weight.low_rank), weight.base.shape[-2:]
        size = num_outputs * num_inputs
        experts: list[list[Segment]] = [[] for _ in range(weight.base.numel() // size)]
        try:
            for row_block in weight.row_blocks():
                if row_block.takes_low_rank:
                    expert, within = divmod(row_block.block.offset, size)
                    experts[expert].append(_segment(row_block, within, num_inputs))
            table = segment_table(experts, num_outputs, num_inputs)
        except ValueError as error:
            raise cannot_take(name, str(error)) from None
        table = table.to(weight.layout.spec[2])
        return cls(name, table, (num_outputs, num_inputs), flags, rank)

    def add(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        tokens: torch.Tensor,
        experts: torch.Tensor | None = None,
        gates: torch.Tensor | None = None,
    ) -> None:
        if (y.shape[-1], x.shape[-1]) != self.widths:
            raise cannot_take(self.name, "its back end pads or reshapes it")
        torch.ops.vllm.add_members(
            y, x, self.segments, tokens, self.flags, self.rank, experts, gates
        )


def cannot_take(name: str, cause: str) -> Refusal:
    return Refusal(
        f"members cannot move {name}, as {cause}; leave it out with --perturb-exclude"
    )


@dataclass
class _LinearHook:
    """Stands in for the `apply` of a linear layer's method."""

    plain: Callable[..., torch.Tensor]
    site: Site
    tokens: torch.Tensor

    def __call__(
        self, layer: nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        y = self.plain(layer, x, bias)
        if y.dim() > 2 and y.shape[:-2].numel() > 1:
            raise cannot_take(self.site.name, "it gets several rows for each token")
        self.site.add(y, x, self.tokens)
        return y


def hook_linear(layer: Any, site: Site, tokens: torch.Tensor) -> None:
    method = copy.copy(layer.quant_method)
    method.apply = _LinearHook(layer.quant_method.apply, site, tokens)
    layer.quant_method = method
    layer.requires_unquantized_input = True


def widen_logits(model: nn.Module) -> None:
    """In bfloat16, a logit's step is often more than a member's noise moves it."""
    plain = UnquantizedEmbeddingMethod | UnquantizedLinearMethod
    modules = list(model.modules())
    heads: list[Any] = [m for m in modules if isinstance(m, VocabParallelEmbedding)]
    # Upstream then reads the weight itself, which a CPU's back end may have dropped.
    if all(isinstance(h.quant_method, plain) and h.weight.numel() for h in heads):
        for module in modules:
            if isinstance(module, LogitsProcessor):
                module.head_dtype = torch.float32
