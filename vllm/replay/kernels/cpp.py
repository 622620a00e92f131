"""The kernel of `csrc/cpu/draw.cpp`, which the CPU flavour installs."""

from importlib.util import find_spec

import torch

from vllm.replay.kernels import twins

_library = find_spec("vllm._poc_C")
if _library is None or _library.origin is None:
    raise ImportError(
        "The CPU kernels are missing: install with VLLM_TARGET_DEVICE=cpu"
    )
torch.ops.load_library(_library.origin)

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
