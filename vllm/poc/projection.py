"""The prefill scheme's last stage: from a nonce's last hidden state to its vector."""

import torch

from vllm.poc.gpu_random import direction, pick


def normalize(x: torch.Tensor) -> torch.Tensor:
    return x / (x.norm(dim=-1, keepdim=True) + 1e-8)


def rotate(x: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
    """Reflect each row of `x` along the directions of its row of `seeds`, in order."""
    for v in direction(seeds, x.shape[-1]).unbind(-2):
        x = x - 2 * (x * v).sum(-1, keepdim=True) * v
    return x


def project(
    hidden: torch.Tensor, pick_seeds: torch.Tensor, rotation_seeds: torch.Tensor
) -> torch.Tensor:
    """Map `[n, H]` states to `[n, k]` float32 vectors by `[n]`, `[n, k-1]` seeds."""
    dimensions = pick(pick_seeds, hidden.shape[-1], rotation_seeds.shape[-1] + 1)
    picked = normalize(hidden.float()).gather(-1, dimensions)
    return normalize(rotate(picked, rotation_seeds))
