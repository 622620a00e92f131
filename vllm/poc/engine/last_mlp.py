"""Run the last layer's MLP or experts only for the rows that PoC's head will read.

Nothing after that layer's attention reaches the KV cache or another position, and the
head reads one position of a prompt. The other rows come out as zeros. A CUDA graph
serves steps that read any of their rows, so it holds the whole MLP.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from vllm.forward_context import get_forward_context
from vllm.model_executor.models.utils import sequence_parallel_chunk_impl
from vllm.poc.engine import gates
from vllm.poc.engine.decoders import replaced
from vllm.poc.engine.rows import Rows
from vllm.utils import torch_utils

_CONTEXT_KEY = "poc_last_mlp"


def _run(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    context = get_forward_context()
    forward, rows = context.additional_kwargs[_CONTEXT_KEY]
    if rows is None:
        return forward(x, *args, **kwargs)
    is_sharded = not rows.is_whole(x)
    if context.dp_metadata is None and not is_sharded:
        # Padding comes last in a step, so its mask still fits these few rows.
        with gates.only(rows):
            given = tree_map_only(torch.Tensor, rows.gather, (x, *args))
            return rows.spread(forward(*given, **kwargs))

    # These experts also take other ranks' tokens, in numbers that were agreed before
    # the step. So the rows stay, but pass for padding, which upstream gives no expert.
    is_read = rows.spread(x.new_ones(len(rows.indices), 1, dtype=torch.bool))
    is_unread = ~(sequence_parallel_chunk_impl(is_read) if is_sharded else is_read)
    padding = context.is_padding
    context.is_padding = None if padding is None else is_unread.squeeze(-1)
    try:
        # A drafter reads every row, and must not find NaN in one that was not written.
        return forward(x, *args, **kwargs).masked_fill(is_unread, 0)
    finally:
        context.is_padding = padding


def _op(x: torch.Tensor) -> torch.Tensor:
    out = _run(x)
    # Experts may work in place, and the compiler takes an operator's output to be new.
    return out.clone() if out.data_ptr() == x.data_ptr() else out.contiguous()


# The compiler cannot see into a custom op, so one compiled graph serves any rows.
torch_utils.direct_register_custom_op(
    "poc_last_mlp", _op, fake_impl=lambda x: x.new_empty(x.shape)
)


def _forward(*args: Any, **kwargs: Any) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return torch.ops.vllm.poc_last_mlp(*args, **kwargs)
    return _run(*args, **kwargs)


@contextmanager
def applied(mlp: nn.Module, rows: Rows | None) -> Iterator[None]:
    """For one forward pass. Without `rows`, the MLP runs on all of them."""
    get_forward_context().additional_kwargs[_CONTEXT_KEY] = mlp.forward, rows
    with replaced({mlp: _forward}):
        yield
