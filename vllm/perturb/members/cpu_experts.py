"""Experts for a CPU in separate steps, between which members' noise can be added.

Upstream's kernel for CPUs does both products and the activation in one call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import gelu, linear, silu

from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import (
    LoRAExpertsMixin,
)
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.experts_noise import ExpertsNoise

_ACTIVATIONS: dict[MoEActivation, Callable[[torch.Tensor], torch.Tensor]] = {
    MoEActivation.SILU: silu,
    MoEActivation.GELU: gelu,
    MoEActivation.GELU_TANH: partial(gelu, approximate="tanh"),
}


def _empty_result(
    x: torch.Tensor,
    weights: torch.Tensor,
    biases: torch.Tensor | None,
    experts: torch.Tensor,
) -> torch.Tensor:
    return x.new_empty(*experts.shape, weights.shape[1])


def _experts_linear(
    x: torch.Tensor,
    weights: torch.Tensor,
    biases: torch.Tensor | None,
    experts: torch.Tensor,
) -> torch.Tensor:
    """A row for each of `experts`, which is zero for another rank's."""
    y = _empty_result(x, weights, biases, experts).zero_()
    chosen, rows_per_input = experts.flatten(), experts.numel() // max(1, len(x))
    for expert in chosen[chosen >= 0].unique().tolist():
        [rows] = torch.where(chosen == expert)
        bias = None if biases is None else biases[expert]
        y.flatten(0, 1)[rows] = linear(x[rows // rows_per_input], weights[expert], bias)
    return y


# An op, because its loop depends on the routing and so cannot be compiled.
direct_register_custom_op(
    "experts_linear", _experts_linear, fake_impl=_empty_result, dispatch_key="CPU"
)


class UnfusedExperts(LoRAExpertsMixin, CPUUnquantizedExperts):
    _noise: ExpertsNoise | None = None

    def set_lora_context(self, ctx: Any) -> None:
        self._noise = ctx

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """The weights stay as they were loaded."""
        if (activation := self.moe_config.activation) not in _ACTIVATIONS:
            cause = f"on a CPU, experts may not use {activation.value}"
            raise ValueError(f"Cannot serve members: {cause}")

    def _activated(self, activation: MoEActivation, up: torch.Tensor) -> torch.Tensor:
        gate, linear_part = up.chunk(2, -1)
        limit = self.activation_config.clamp_limit
        if activation == MoEActivation.SILU and limit is not None:
            gate, linear_part = gate.clamp(max=limit), linear_part.clamp(-limit, limit)
        return _ACTIVATIONS[activation](gate) * linear_part

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        a2_scale: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        noise, product = self._noise, torch.ops.vllm.experts_linear
        experts = topk_ids if expert_map is None else expert_map[topk_ids]
        up = product(hidden_states, w1, self.w1_bias, experts)
        if noise is not None:
            noise.add_up(up, hidden_states, experts, None)
        inner = self._activated(activation, up.flatten(0, 1))
        down = product(inner, w2, self.w2_bias, experts)
        if not apply_router_weight_on_input:
            down *= topk_weights.unsqueeze(-1)
        if noise is not None:
            noise.add_down(down, inner, experts, topk_weights)
        output.copy_(down.sum(1))
