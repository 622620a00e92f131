"""Give members' noise to a mixture of experts, or say why its kernels cannot add it."""

from typing import Any

import torch

from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.naive_dp_ep import (
    MoEPrepareAndFinalizeNaiveDPEPModular,
)
from vllm.perturb.errors import Refusal
from vllm.perturb.members.cpu_experts import UnfusedExperts
from vllm.perturb.members.hooks import Site, cannot_take
from vllm.v1.experts_noise import ExpertsNoise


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
    adders = {key: site.add for key, site in sites.items()}
    noise = ExpertsNoise(adders.get("w13_weight"), adders.get("w2_weight"), tokens)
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
        gatherer.set_lora_context(noise)
    experts.set_lora_context(noise)
