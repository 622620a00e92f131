"""Add members' noise between the two products of a mixture of experts.

Upstream's unfused experts hand each product to the LoRA kernels of their context, which
it calls a punica wrapper. Members get a context with no adapters, and kernels of ours.
"""

from typing import Any, NamedTuple

import torch

from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep import (
    MoEPrepareAndFinalizeNaiveDPEPModular,
)
from vllm.perturb.errors import Refusal
from vllm.perturb.members.cpu_experts import UnfusedExperts
from vllm.perturb.members.hooks import Site, cannot_take


class _TokenMapping(NamedTuple):
    token_lora_mapping: torch.Tensor


class ExpertsNoise:
    """The part of upstream's `PunicaWrapperBase` that experts use."""

    def __init__(self, sites: dict[str, Site], tokens: torch.Tensor) -> None:
        self._up, self._down = sites.get("w13_weight"), sites.get("w2_weight")
        self._tokens = tokens
        self.token_mapping_meta = _TokenMapping(tokens)
        """Under data parallelism, upstream gathers it from every replica."""

    def tokens_of(self, gathered: torch.Tensor | None) -> torch.Tensor:
        return self._tokens if gathered is None else gathered

    def add_up(self, *operands: torch.Tensor) -> None:
        if self._up is not None:
            self._up.add(*operands)

    def add_down(self, *operands: torch.Tensor) -> None:
        if self._down is not None:
            self._down.add(*operands)

    def add_lora_w13(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: Any,
        lora_b_stacked: Any,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        expert_map: torch.Tensor | None,
        *unused: Any,
        add_inputs: bool,
        token_lora_mapping: torch.Tensor | None,
    ) -> tuple[None, torch.Tensor, None, torch.Tensor]:
        """Upstream hands what this returns to `add_lora_w2`."""
        tokens = self.tokens_of(token_lora_mapping)
        experts = topk_ids if expert_map is None else expert_map[topk_ids]
        self.add_up(y, x, tokens, experts)
        return None, experts, None, tokens

    def add_lora_w2(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: Any,
        lora_b_stacked: Any,
        topk_weights: torch.Tensor,
        sorted_token_ids_lora: None,
        expert_ids_lora: torch.Tensor,
        num_tokens_post_padded_lora: None,
        token_lora_mapping: torch.Tensor,
        *unused: Any,
        add_inputs: bool,
    ) -> None:
        self.add_down(y, x, token_lora_mapping, expert_ids_lora, topk_weights)


def _context(layer: Any, noise: Any) -> MoELoRAContext:
    config = layer.moe_config
    return MoELoRAContext(
        w13_lora_a_stacked=(),
        w13_lora_b_stacked=(),
        w2_lora_a_stacked=(),
        w2_lora_b_stacked=(),
        adapter_enabled=torch.empty(0),
        max_loras=0,
        top_k=config.experts_per_token,
        w13_num_slices=1,  # A site knows where gate and up lie.
        fully_sharded=False,
        tp_rank=config.tp_rank,
        tp_size=config.tp_size,
        local_num_experts=config.num_local_experts,
        punica_wrapper=noise,
        use_tuned_config=False,
    )


def hook(layer: Any, sites: dict[str, Site], tokens: torch.Tensor) -> None:
    layer._ensure_moe_quant_config_init()
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    experts = kernel.fused_experts if kernel else None
    if not kernel or not isinstance(
        experts, TritonExperts | MarlinExperts | UnfusedExperts
    ):
        raise Refusal(
            "members need the experts' products apart: use --moe-backend triton"
        )
    if layer.apply_router_weight_on_input:
        raise cannot_take(min(s.name for s in sites.values()), "its input is gated")
    context = _context(layer, ExpertsNoise(sites, tokens))
    if (parallel := layer.moe_config.moe_parallel_config).dp_size > 1:
        # Otherwise the experts would not get the other replicas' unquantised inputs.
        can_gather = parallel.use_ep or experts.quant_dtype is None
        gatherer = kernel.prepare_finalize
        if not can_gather or not isinstance(
            gatherer, MoEPrepareAndFinalizeNaiveDPEPModular
        ):
            raise Refusal(
                "under data parallelism, members need --enable-expert-parallel and "
                "--all2all-backend allgather_reducescatter"
            )
        gatherer.set_lora_context(context)
    experts.set_lora_context(context)
