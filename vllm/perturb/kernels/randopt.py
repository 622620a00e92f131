"""RandOpt's noise, which depends on the device and on how weights are fused and cut."""

import torch

from vllm.perturb.kernels import twins
from vllm.perturb.kernels.blocks import Layout, Noise


def perturb(
    out: torch.Tensor, base: torch.Tensor, layout: Layout, noise: Noise
) -> None:
    shape = out.shape[::-1] if layout.is_transposed else out.shape
    delta = None
    for seed, sigma in noise.steps:
        generator = torch.Generator(out.device).manual_seed(seed)
        term = torch.randn(
            shape, generator=generator, dtype=torch.float32, device=out.device
        ).mul_(sigma)
        delta = term if delta is None else delta.add_(term)
    assert delta is not None
    if layout.is_transposed:
        delta = delta.t().contiguous()
    for block in layout.blocks:
        noise.num_changed += twins.add(out, base, layout, block, block.view(delta))
