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


def _polar(first: torch.Tensor, second: torch.Tensor) -> list[torch.Tensor]:
    """Two hashes give a pair of normals, by Box and Muller's method."""
    radius = (-2 * (first.float() / 2**32).clamp(min=1e-10).log()).sqrt()
    angle = 2 * math.pi * (second.float() / 2**32)
    return [radius * angle.cos(), radius * angle.sin()]


def normal(seeds: torch.Tensor, length: int) -> torch.Tensor:
    """`length` float32 normals per seed, along a new last axis."""
    hashes = _hashes(seeds, 2 * ((length + 1) // 2))
    return torch.cat(_polar(*hashes.chunk(2, -1)), -1)[..., :length]


def normal_part(seed: torch.Tensor, length: int, part: range) -> torch.Tensor:
    """Those elements of `normal(seed, length)`, made without the others."""
    num_pairs = (length + 1) // 2
    indices = torch.arange(part.start, part.stop, device=seed.device)
    pairs = indices % num_pairs
    cos, sin = _polar(mix(pairs, seed), mix(num_pairs + pairs, seed))
    return torch.where(indices < num_pairs, cos, sin)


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
