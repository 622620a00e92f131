"""The kernel of `csrc/cpu/draw.cpp`, which the CPU flavour installs."""

import torch

from vllm.fork.kernels import load_cpp
from vllm.replay.kernels import twins

load_cpp()

# These touch only a few numbers for each row, so the twins are quick enough.
exponentials, accept = twins.exponentials, twins.accept


def draw(
    logits: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    requests: twins.Requests,
) -> torch.Tensor:
    steps = positions + 1 - requests.prompt_lens[slots]
    is_greedy = requests.temperatures[slots] == 0
    return torch.ops.poc.draw(logits, requests.seeds[slots], steps, is_greedy)
