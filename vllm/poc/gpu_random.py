"""The protocol's counter-based randomness in plain torch, batched, on any device.

Unsigned 32-bit words are held in int64. A product may overflow, which is harmless
because only its low 32 bits are kept.
"""

import math

import torch

_MASK = 0xFFFFFFFF


def _rotate_left(x: torch.Tensor, bits: int) -> torch.Tensor:
    return ((x << bits) | (x >> (32 - bits))) & _MASK


def mix(keys: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
    """MurmurHash3 x86_32 of one block, with no length mixed in. Arguments broadcast."""
    block = (_rotate_left((keys * 0xCC9E2D51) & _MASK, 15) * 0x1B873593) & _MASK
    h = (_rotate_left(block ^ seeds, 13) * 5 + 0xE6546B64) & _MASK
    h = ((h ^ (h >> 16)) * 0x85EBCA6B) & _MASK
    h = ((h ^ (h >> 13)) * 0xC2B2AE35) & _MASK
    return h ^ (h >> 16)


def _hashes(seeds: torch.Tensor, count: int) -> torch.Tensor:
    return mix(torch.arange(count, device=seeds.device), seeds.unsqueeze(-1))


def normal(seeds: torch.Tensor, length: int) -> torch.Tensor:
    """`length` float32 normals per seed, along a new last axis."""
    num_pairs = (length + 1) // 2
    uniform = _hashes(seeds, 2 * num_pairs).float() / 2**32
    radius = (-2 * uniform[..., :num_pairs].clamp(min=1e-10).log()).sqrt()
    angle = 2 * math.pi * uniform[..., num_pairs:]
    return torch.cat([radius * angle.cos(), radius * angle.sin()], -1)[..., :length]


def direction(seeds: torch.Tensor, length: int) -> torch.Tensor:
    """The unit vector along `normal`, per seed."""
    vectors = normal(seeds, length)
    return vectors / vectors.norm(dim=-1, keepdim=True)


def pick(seeds: torch.Tensor, hidden_size: int, k_dim: int) -> torch.Tensor:
    """The `k_dim` dimensions with the lowest hashes, per seed, in protocol order.

    That order is all but the last in ascending dimension, then the k-th lowest. `mix`
    is a bijection of its key, so there are no ties.
    """
    lowest = _hashes(seeds, hidden_size).topk(k_dim, largest=False).indices
    return torch.cat([lowest[..., :-1].sort().values, lowest[..., -1:]], -1)
