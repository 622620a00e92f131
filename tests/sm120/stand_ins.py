"""Torch in place of what needs a GPU. All of our Python above it is the real thing."""

import ctypes
from unittest.mock import create_autospec

import torch

from vllm.sm120 import ops, routing, twins


def quantize(x):
    """Activations as E4M3, and a scale for each 1x128."""
    groups = x.float().unflatten(-1, (-1, ops.BLOCK))
    largest = torch.finfo(ops.FP8).max
    scales = groups.abs().amax(-1).clamp(min=1e-10) / largest
    values = (groups / scales[..., None]).clamp(-largest, largest)
    return values.flatten(-2).to(ops.FP8), scales


def _at(address, dtype, shape, strides):
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * ((last + 1) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, tuple(strides))


class TwinLibrary:
    """Sees only what the C entry point would: pointers, sizes and strides."""

    def __init__(self, path=None):
        self.launches = []

    def launch(self, p, tile_rows, device):
        self.launches.append((p.num_groups, p.m, tile_rows))
        dtype = torch.float16 if p.out_is_half else torch.bfloat16
        groups, depth, height = p.num_groups, p.k // 128, -(-p.n // 128)
        twins.grouped_scaled_mm(
            _at(p.out, dtype, (p.m, p.n), (p.out_stride, 1)),
            _at(p.a, ops.FP8, (p.m, p.k), (p.a_stride, 1)),
            _at(p.b, ops.FP8, (groups, p.n, p.k), (p.n * p.b_stride, p.b_stride, 1)),
            _at(p.a_scales, torch.float32, (p.m, depth), p.a_scale_strides),
            _at(p.b_scales, torch.float32, (groups, height, depth), p.b_scale_strides),
            _at(p.offsets, torch.int32, [groups + 1], [1])
            if p.offsets
            else torch.tensor([0, p.m]),
        )


def dequantize(values, scales, rows_per_scale=128):
    scales = scales.repeat_interleave(rows_per_scale, -2).repeat_interleave(128, -1)
    return values.double() * scales[..., : values.shape[-2], :]


def silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def plain_moe(x, up, down, weights, ids, activation=silu_and_mul):
    """A token at a time, with dequantised weights and exact activations."""
    out = torch.zeros_like(x, dtype=torch.float64)
    up, down = dequantize(*up), dequantize(*down)
    for token, choice in (ids >= 0).nonzero():
        expert = ids[token, choice]
        hidden = activation(up[expert] @ x[token].double())
        out[token] += weights[token, choice] * (down[expert] @ hidden)
    return out


def replace_triton(patch):
    for name in ("route", "permute", "combine"):
        patch.setattr(routing, name, getattr(twins, name))


def replace_quantizers(patch):
    """Upstream's CUDA ones, keeping their signatures."""
    from vllm.sm120 import experts

    for name, twin in {
        "per_token_group_quant_fp8": lambda x, *_, **__: quantize(x),
        "silu_and_mul_per_block_quant": lambda x, *_, **__: quantize(
            silu_and_mul(x.float())
        ),
    }.items():
        patch.setattr(
            experts, name, create_autospec(getattr(experts, name), side_effect=twin)
        )


def replace_upstream(patch):
    """The GEMMs that ours are compared with, keeping their signatures."""
    from vllm.sm120 import selfcheck

    def dense(a, b, scale_a, scale_b, out_dtype):
        # The layouts that upstream's kernel assumes.
        assert all(t.is_contiguous() for t in (a, b.T, scale_a.T, scale_b.T))
        return twins.scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype)

    def moe(x, w1, w2, weights, ids, quant_config):
        up, down = (w1, quant_config.w1_scale), (w2, quant_config.w2_scale)
        return plain_moe(x, up, down, weights, ids)

    for module, name, twin in (
        (selfcheck._custom_ops, "cutlass_scaled_mm", dense),
        (selfcheck.fused_moe, "fused_experts", moe),
    ):
        stand_in = create_autospec(getattr(module, name), side_effect=twin)
        patch.setattr(module, name, stand_in)
