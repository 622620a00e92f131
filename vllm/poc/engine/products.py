"""Leave out a gate's matrix product in a step that replaces all of its logits."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import nn

from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.poc.engine.decoders import replaced
from vllm.poc.engine.gates import Gates
from vllm.utils import torch_utils

_CONTEXT_KEY = "poc_products"


def _blank(x: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    return x.new_empty(x.shape[0], width, dtype=dtype)


def _op(x: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    in_turn, skips = get_forward_context().additional_kwargs[_CONTEXT_KEY]
    gate = next(in_turn)
    if skips:
        return _blank(x, width, dtype)
    return GateLinear.forward(gate, x)[0].contiguous()


# The compiler cannot see into a custom op, so one compiled graph serves both schemes.
# The op takes the gates in turn, so every layer has the same graph.
torch_utils.direct_register_custom_op("poc_product_next", _op, fake_impl=_blank)


def _forward(gate: Any, skips: bool, x: torch.Tensor) -> object:
    kind = gate.output_size, gate.out_dtype or gate.weight.dtype
    if torch.compiler.is_compiling():
        return torch.ops.vllm.poc_product_next(x, *kind), None
    return (_blank(x, *kind), None) if skips else GateLinear.forward(gate, x)


class Products:
    """The products of the seeded gates in these MLPs, which are a known decoder's."""

    def __init__(self, mlps: Iterable[nn.Module], gates: Gates) -> None:
        self._gates = [
            mlp.gate
            for mlp in mlps
            if getattr(mlp, "experts", None) in gates and type(mlp.gate) is GateLinear
        ]

    def __bool__(self) -> bool:
        return bool(self._gates)

    @contextmanager
    def applied(self, skips: bool) -> Iterator[None]:
        """With `skips` the logits are left unwritten, so no row may keep its own."""
        context = get_forward_context()
        context.additional_kwargs[_CONTEXT_KEY] = cycle(self._gates), skips
        with replaced({gate: partial(_forward, gate, skips) for gate in self._gates}):
            yield
