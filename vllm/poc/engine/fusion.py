"""Reflect a layer's output where the next layer adds it to the residual.

A reflection of its own reads and writes the output and the residual once more. So in a
known decoder, a layer that another follows on the same rank returns them unreflected.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from vllm.poc.engine.decoders import Decoder, replaced
from vllm.poc.engine.reflections import expect_turn, next_turn
from vllm.utils import torch_utils

# Up to this many tokens, upstream mixes the streams inside a kernel that does more.
_FEW_TOKENS = 32


def _op(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> list[torch.Tensor]:
    kernels, vector_for, _ = next_turn()
    return kernels.reflect_add(x, residual, vector_for(x), weight, eps)


def _fake(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 if weight is None else 2)]


torch_utils.direct_register_custom_op("poc_reflect_add_next", _op, fake_impl=_fake)


def _add_and_norm(
    row: int, norm: Any, is_quantized: bool, x: torch.Tensor, residual: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    weight, eps = norm.weight.data, norm.variance_epsilon
    if not torch.compiler.is_compiling():
        expect_turn(row)
        kernels, vector_for, _ = next_turn()
        # Upstream's own kernel overwrites both too.
        total, x = kernels.reflect_add(x, residual, vector_for(x), weight, eps, True)
    elif is_quantized:
        # The compiler fuses its own norm with the cast to FP8, which saves more.
        [total] = torch.ops.vllm.poc_reflect_add_next(x, residual, None, eps)
        x = type(norm).forward(norm, total)
    else:
        total, x = torch.ops.vllm.poc_reflect_add_next(x, residual, weight, eps)
    return x, total


def _mix(
    row: int, places: tuple[int, ...], layer: nn.Module, args: tuple[Any, ...]
) -> tuple[Any, ...]:
    x, streams, post, comb = (args[place] for place in places)
    expect_turn(row)
    kernels, vector_for, _ = next_turn()
    new: tuple[torch.Tensor | None, ...]
    if len(x) > _FEW_TOKENS:
        mixing = post.contiguous(), comb.contiguous()
        kernels.reflect_mix(x, streams, vector_for(x), *mixing)
        # Given mixed streams alone, a layer goes on with the kernels that follow a mix.
        new = streams, None, None, None
    else:
        v = vector_for(x)
        new = kernels.reflect(x, v), kernels.reflect(streams, v), post, comb
    changed = dict(zip(places, new, strict=True))
    return tuple(changed.get(place, arg) for place, arg in enumerate(args))


class Fusion:
    def __init__(
        self, decoder: Decoder, layers: Mapping[int, nn.Module], is_quantized: bool
    ) -> None:
        self._followers = list(layers.values())[1:]
        self._streams, self._is_quantized = decoder.streams, is_quantized
        self.kernel = "reflect_mix" if decoder.streams else "reflect_add"

    @staticmethod
    def suits(layers: Mapping[int, nn.Module]) -> bool:
        """GLM may have a single stream, or on Blackwell a larger kernel that mixes."""
        return len(layers) > 1 and all(
            getattr(layer, "mhc", True) and not getattr(layer, "use_mega_mhc", False)
            for layer in layers.values()
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one forward pass, in which `Reflections` hooks only the last layer."""
        with ExitStack() as stack:
            for row, layer in enumerate(self._followers):
                if self._streams:
                    hook = partial(_mix, row, self._streams)
                    stack.enter_context(layer.register_forward_pre_hook(hook))
                else:
                    norm: Any = layer.input_layernorm
                    forward = partial(_add_and_norm, row, norm, self._is_quantized)
                    stack.enter_context(replaced({norm: forward}))
            yield
