"""The start-up check: `python -m vllm.sm120.selfcheck [GPU]` exits 1 on a mismatch.

The references are upstream's kernels that keep FP32 scales: CUTLASS for dense layers
and Triton for MoE. DeepGEMM requantises, so it cannot serve as one.
"""

import sys
from itertools import chain

import torch
from torch import Tensor

from vllm import _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
    RoutingMethodType,
    fp8_w8a8_moe_quant_config,
)
from vllm.sm120 import checks, library, ops
from vllm.sm120.checks import BATCHES, DEPTH, Checks, Samples, compare
from vllm.sm120.experts import Sm120Experts
from vllm.sm120.moe import Quantized

# bfloat16's tolerance applies to float16 too, because upstream's kernels need not
# accumulate in full FP32.
GEMM_TOLERANCE = checks.TOLERANCE[torch.bfloat16]
# An MoE layer quantises twice, with about 2.6% error each time, and upstream may round
# to other values. A token sent to a wrong expert is off by about 100%, so this loose
# limit catches it. `checks` holds each part to a tight limit.
LAYER_TOLERANCE = 0.15


def dense(samples: Samples) -> Checks:
    b = samples.weights(1024, DEPTH)
    for m in BATCHES:
        a = samples.activations(m, DEPTH)
        single = (samples.scales(1, 1), samples.scales(1, 1) / 32)
        for kind, scales in ("block", (a.scales, b.scales)), ("tensor", single):
            for dtype in ops.OUT_DTYPES:
                ours = ops.scaled_mm(a.values, b.values, *scales, dtype)
                theirs = _custom_ops.cutlass_scaled_mm(
                    a.values, b.values.T, scales[0], scales[1].T, dtype
                )
                name = f"upstream's dense, per {kind}, M={m}, {dtype}"
                yield compare(name, ours, theirs, GEMM_TOLERANCE)


class Layer:
    """One SiLU MoE layer, run by our experts or by upstream's Triton kernel."""

    def __init__(self, up: Quantized, down: Quantized, top_k: int) -> None:
        self.weights = (up.values, down.values)
        self.quantization: FusedMoEQuantConfig = fp8_w8a8_moe_quant_config(
            w1_scale=up.scales, w2_scale=down.scales, block_shape=[ops.BLOCK] * 2
        )
        num_experts, hidden_dim, intermediate_size = down.values.shape
        config = FusedMoEConfig(
            num_experts=num_experts,
            experts_per_token=top_k,
            hidden_dim=hidden_dim,
            intermediate_size=intermediate_size,
            num_local_experts=num_experts,
            num_logical_experts=num_experts,
            activation=MoEActivation.SILU,
            device=up.values.device,
            routing_method=RoutingMethodType.Default,
            moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=torch.bfloat16,
        )
        self.experts = Sm120Experts(config, self.quantization)

    def ours(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        num_experts, n, k = self.weights[0].shape
        shapes = self.experts.workspace_shapes(
            len(x),
            n,
            k,
            topk_ids.shape[1],
            num_experts,
            num_experts,
            None,
            MoEActivation.SILU,
        )
        workspace13, workspace2, out = map(x.new_empty, shapes)
        self.experts.apply(
            out,
            x,
            *self.weights,
            topk_weights,
            topk_ids,
            MoEActivation.SILU,
            num_experts,
            expert_map=None,
            a1q_scale=None,
            a2_scale=None,
            workspace13=workspace13,
            workspace2=workspace2,
            expert_tokens_meta=None,
            apply_router_weight_on_input=False,
        )
        return out

    def theirs(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return fused_moe.fused_experts(
            x, *self.weights, topk_weights, topk_ids, quant_config=self.quantization
        )


def moe(samples: Samples) -> Checks:
    layer = Layer(samples.weights(8, 1024, 1024), samples.weights(8, 1024, 512), 2)
    for m in (3, 400):
        inputs = (samples.normal(m, 1024).bfloat16(), *samples.choices(m, 8, 2))
        ours, theirs = layer.ours(*inputs), layer.theirs(*inputs)
        yield compare(f"upstream's MoE layer, M={m}", ours, theirs, LAYER_TOLERANCE)


def against_upstream(device: torch.device) -> Checks:
    samples = Samples(device)
    with set_current_vllm_config(VllmConfig()):
        yield from dense(samples)
        yield from moe(samples)


def main(gpu: str = "0") -> None:
    if (path := library.installed()) is None:
        sys.exit("This build lacks the SM120 kernels.")
    device = torch.device("cuda", int(gpu))
    torch.cuda.set_device(device)
    ops.implement(library.Library(path).launch)
    results = chain(checks.against_twins(device), against_upstream(device))
    sys.exit(not checks.report(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
