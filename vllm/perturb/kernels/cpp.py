"""The kernels of `perturb.cpp` and `signs.cpp`, which the CPU flavour installs."""

from importlib.util import find_spec

import torch

from vllm.perturb.kernels.blocks import Noise, Plan

_library = find_spec("vllm._poc_C")
if _library is None or _library.origin is None:
    raise ImportError(
        "The CPU kernels are missing: install with VLLM_TARGET_DEVICE=cpu"
    )
torch.ops.load_library(_library.origin)


def perturb(out: torch.Tensor, base: torch.Tensor, plan: Plan, noise: Noise) -> None:
    noise.num_changed += torch.ops.poc.perturb(
        out, base, plan.table, plan.scales, noise.seeds, noise.sigmas
    )


def signs(
    keys: torch.Tensor, name: int, side: int, index: int, count: int
) -> torch.Tensor:
    out = keys.new_empty((len(keys), count), dtype=torch.float32)
    torch.ops.poc.fill_signs(out, keys, name, side, index)
    return out


add_members = torch.ops.poc.add_members.default
