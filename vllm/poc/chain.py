"""The decode scheme's mathematics: each step's point seeds the next step.

Everything here maps tensors to tensors whose shapes follow from the arguments' shapes,
and reads none of them on the host, so a CUDA graph can capture it.
"""

import hashlib
from enum import IntEnum
from pathlib import Path

import torch

from vllm.poc.gpu_random import mix, pick
from vllm.poc.projection import normalize

NUM_POINTS = 16
NOT_FINITE = NUM_POINTS
"""A miner's token for a step whose scores are not finite."""
SPHERE_DIM = 256
CODEBOOK_PATH = Path(__file__).with_name("codebook.hex")
_CODEBOOK_SHA256 = "2201d1093583f43f328dd4643ddf1f34737f6da8c1956395c43fd093e357e34f"


class Salt(IntEnum):
    INPUT = 0x0D
    PICK = 0x91
    TOKEN = 0x57


def load_codebook(path: Path = CODEBOOK_PATH) -> torch.Tensor:
    """`[16, 256]` float32. A line of the file is the first 16 values of a row."""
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
    # Not a matmul, which a GPU may be told to run in TF32.
    return (query.unsqueeze(-2) * codebook).sum(-1)


def routing_table(num_experts: int, top_k: int) -> torch.Tensor:
    """Row `start` holds a gate's logits when its experts begin at `start`."""
    experts = torch.arange(num_experts, device="cpu")
    ranks = (experts - experts.unsqueeze(-1)) % num_experts
    return torch.where(ranks < top_k, 100 + top_k - ranks, -10_000).float()
