"""The grouped GEMM as vLLM's MoE experts, on the checkpoint's weights and scales."""

from torch import Tensor

import vllm.model_executor.layers.fused_moe.modular_kernel as mk
from vllm._custom_ops import silu_and_mul_per_block_quant
from vllm.model_executor.layers.fused_moe.activation import (
    MoEActivation,
    apply_moe_activation_supported,
)
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceNoOP,
)
from vllm.model_executor.layers.quantization.utils.fp8_utils import (
    per_token_group_quant_fp8,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)
from vllm.sm120 import ops
from vllm.sm120.moe import Quantized, run_experts


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    # By default upstream rounds scales to powers of two wherever DeepGEMM exists.
    return per_token_group_quant_fp8(
        x, ops.BLOCK, column_major_scales=True, use_ue8m0=False
    )


class Sm120Experts(mk.FusedMoEExpertsModular):
    @staticmethod
    def is_supported_config(
        cls: type[mk.FusedMoEExperts],
        moe_config: FusedMoEConfig,
        weight_key: QuantKey | None,
        activation_key: QuantKey | None,
        activation_format: mk.FusedMoEActivationFormat,
    ) -> tuple[bool, str | None]:
        widths = (moe_config.hidden_dim, moe_config.intermediate_size_per_partition)
        if any(width % ops.BLOCK for width in widths):
            return False, f"a rank's widths {widths} must be multiples of 128"
        if moe_config.in_dtype not in ops.OUT_DTYPES:
            return False, "the output must be bfloat16 or float16"
        if moe_config.has_bias:
            return False, "the experts must have no bias"
        return mk.FusedMoEExperts.is_supported_config(
            cls, moe_config, weight_key, activation_key, activation_format
        )

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.PaddedStandard

    @staticmethod
    def _supports_current_device() -> bool:
        """`selection` offers this class only after the card's start-up check."""
        return True

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_quant_scheme(
        weight_key: QuantKey | None, activation_key: QuantKey | None
    ) -> bool:
        wanted = (kFp8Static128BlockSym, kFp8Dynamic128Sym)
        return (weight_key, activation_key) == wanted

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return apply_moe_activation_supported(activation)

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: FusedMoEParallelConfig) -> bool:
        return True

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        """False if ranks exchange tokens: all must quantise alike, on any kernel."""
        parallel = self.moe_config.moe_parallel_config
        return parallel.dp_size == 1 and not parallel.use_all2all_kernels

    def finalize_weight_and_reduce_impl(self) -> mk.TopKWeightAndReduce:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(
        self,
        M: int,
        N: int,
        K: int,
        topk: int,
        global_num_experts: int,
        local_num_experts: int,
        expert_tokens_meta: mk.ExpertTokensMetadata | None,
        activation: MoEActivation,
    ) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """Shapes for the activation's result, each GEMM's in turn, and the output."""
        activated = self.adjust_N_for_activation(N, activation)
        return (M * topk, activated), (M * topk, max(N, K)), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: mk.ExpertTokensMetadata | None,
        apply_router_weight_on_input: bool,
    ) -> None:
        def activate(hidden: Tensor) -> tuple[Tensor, Tensor]:
            unclamped = self.activation_config.clamp_limit is None
            if activation == MoEActivation.SILU and unclamped:
                return silu_and_mul_per_block_quant(
                    hidden, ops.BLOCK, ops.FP8, is_scale_transposed=True
                )
            self.activation(activation, workspace13, hidden)
            return _quantize(workspace13)

        if a1q_scale is None:
            hidden_states, a1q_scale = _quantize(hidden_states.contiguous())
        assert self.w1_scale is not None
        assert self.w2_scale is not None
        run_experts(
            output,
            Quantized(hidden_states, a1q_scale),
            Quantized(w1, self.w1_scale.float()),
            Quantized(w2, self.w2_scale.float()),
            topk_ids,
            None if apply_router_weight_on_input else topk_weights,
            expert_map,
            activate,
            workspace2,
        )
