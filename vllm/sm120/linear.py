"""The dense GEMM as vLLM's linear kernels.

They extend upstream's CUTLASS kernels, and so keep those weight layouts and quantisers.
"""

import torch
from torch import Tensor

from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    FP8BlockParams,
)
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import (
    CutlassFp8BlockScaledMMKernel,
    CutlassFP8ScaledMMLinearKernel,
)
from vllm.model_executor.kernels.linear.scaled_mm.deep_gemm import (
    DeepGemmFp8BlockScaledMMKernel,
)
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import (
    FP8ScaledMMLinearLayerConfig,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.utils import replace_parameter
from vllm.sm120 import ops

Verdict = tuple[bool, str | None]


def _fits(config: FP8ScaledMMLinearLayerConfig, weight_group: GroupShape) -> Verdict:
    if config.weight_quant_key.scale.group_shape != weight_group:
        return False, "weight scales must be per tensor or per 128x128"
    if (config.out_dtype or config.input_dtype) not in ops.OUT_DTYPES:
        return False, "the output must be bfloat16 or float16"
    if config.weight_shape[1] % ops.BLOCK:
        return False, "K must be a multiple of 128"
    return True, None


class Sm120BlockKernel(CutlassFp8BlockScaledMMKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        """`selection` offers this class only after the card's start-up check."""
        return True, None

    @classmethod
    def can_implement(cls, config: FP8ScaledMMLinearLayerConfig) -> Verdict:
        fits, reason = _fits(config, GroupShape(ops.BLOCK, ops.BLOCK))
        return super().can_implement(config) if fits else (fits, reason)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        deep_gemm = DeepGemmFp8BlockScaledMMKernel
        if getattr(layer, "is_bmm", False) and deep_gemm.is_supported()[0]:
            # DeepSeek-V4 hands these weights to DeepGEMM itself, in DeepGEMM's layout.
            deep_gemm(self.config).process_weights_after_loading(layer)
            return
        super().process_weights_after_loading(layer)
        params = FP8BlockParams.from_layer(layer)
        if params.block_scale.dtype != torch.float32:
            # The conversion is exact for E8M0 and bfloat16 scales alike.
            scales = params.block_scale.data.float()
            replace_parameter(layer, params.block_scale_attr, scales)

    def apply_block_scaled_mm(
        self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor
    ) -> Tensor:
        return ops.scaled_mm(A, B, As, Bs, self.config.out_dtype)


class Sm120TensorKernel(CutlassFP8ScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> Verdict:
        """`selection` offers this class only after the card's start-up check."""
        return True, None

    @classmethod
    def can_implement(cls, c: FP8ScaledMMLinearLayerConfig) -> Verdict:
        return _fits(c, GroupShape.PER_TENSOR)

    def apply_scaled_mm(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Tensor | None,
        output_shape: list,
    ) -> Tensor:
        if Bs.numel() > 1:
            # Some loaders give a fused layer a scale per channel, which only upstream's
            # kernel takes.
            return super().apply_scaled_mm(
                A=A,
                B=B,
                out_dtype=out_dtype,
                As=As,
                Bs=Bs,
                bias=bias,
                output_shape=output_shape,
            )
        n = self.logical_output_size
        out = ops.scaled_mm(A, B.T[:n], As.reshape(-1, 1), Bs, out_dtype)
        if bias is not None:
            out = out + bias.to(out_dtype)
        return out.view(*output_shape[:-1], n)
