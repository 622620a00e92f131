"""The kernels of `perturb.cpp` and `signs.cpp`, which the CPU flavour installs."""

import torch

from vllm.fork.kernels import load_cpp
from vllm.perturb.kernels.blocks import Layout, Noise

load_cpp()


def perturb(
    out: torch.Tensor, base: torch.Tensor, layout: Layout, noise: Noise
) -> None:
    noise.num_changed += torch.ops.poc.perturb(
        out, base, layout.table, layout.scales, noise.seeds, noise.sigmas
    )


def signs(
    keys: torch.Tensor, name: int, side: int, index: int, count: int
) -> torch.Tensor:
    out = keys.new_empty((len(keys), count), dtype=torch.float32)
    torch.ops.poc.fill_signs(out, keys, name, side, index)
    return out


add_members = torch.ops.poc.add_members.default
