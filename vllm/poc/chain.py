"""The decode scheme's mathematics. "Chain" means a nonce's points, not a blockchain.

A point is the index of the codebook row, one of 16, that is nearest to a step's hidden
state. Each point seeds the next step's input, so the steps must run in order.

The functions of a step never read a tensor on the host, and the shapes of their results
follow from their arguments' shapes, so a CUDA graph can capture them.
"""

import hashlib
from enum import IntEnum
from pathlib import Path

import torch

from vllm.poc.gpu_random import mix, pick
from vllm.poc.projection import normalize

NUM_POINTS = 16
NOT_FINITE = NUM_POINTS
"""A miner emits this in place of a point when a step's scores are not finite."""
SPHERE_DIM = 256
CODEBOOK_PATH = Path(__file__).with_name("codebook.hex")
_CODEBOOK_SHA256 = "2201d1093583f43f328dd4643ddf1f34737f6da8c1956395c43fd093e357e34f"


class Salt(IntEnum):
    INPUT = 0x0D
    PICK = 0x91
    TOKEN = 0x57


def load_codebook(path: Path = CODEBOOK_PATH) -> torch.Tensor:
    """`[16, 256]` float32. A line of the file has 16 values, repeated to fill a row."""
    try:
        rows = [bytes.fromhex(line) for line in path.read_text().split()]
    except ValueError:
        rows = []
    raw = b"".join(row * (SPHERE_DIM // 16) for row in rows)
    if hashlib.sha256(raw).hexdigest() != _CODEBOOK_SHA256:
        raise ValueError(f"{path} is not the protocol's codebook: reinstall vllm")
    return torch.frombuffer(bytearray(raw), dtype=torch.float32).view(NUM_POINTS, -1)


def step_seeds(
    base: torch.Tensor, previous: torch.Tensor, steps: torch.Tensor, salt: Salt
) -> torch.Tensor:
    """The seeds of `steps`, from 1 on, given the points of the steps before them."""
    keys = previous.long() * 0x9E3779B1 + steps * 0x85EBCA77 + int(salt)
    return mix(keys & 0xFFFFFFFF, base)


def scores(
    hidden: torch.Tensor, pick_seeds: torch.Tensor, codebook: torch.Tensor
) -> torch.Tensor:
    """Map `[n, H]` states to `[n, 16]` float32 cosines with the codebook's points."""
    dimensions = pick(pick_seeds, hidden.shape[-1], SPHERE_DIM)
    query = normalize(normalize(hidden.float()).gather(-1, dimensions))
    # A matmul is avoided because a GPU may be set to run it in TF32, which rounds.
    return (query.unsqueeze(-2) * codebook).sum(-1)


def routing_table(num_experts: int, top_k: int) -> torch.Tensor:
    """Row `start` holds an MoE gate's logits for picking experts from `start` on."""
    experts = torch.arange(num_experts, device="cpu")
    ranks = (experts - experts.unsqueeze(-1)) % num_experts
    return torch.where(ranks < top_k, 100 + top_k - ranks, -10_000).float()
