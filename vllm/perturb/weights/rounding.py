"""Round a commit's result so that, on average, none of it is lost.

Rounding to nearest drops every change below half a step of the dtype, and most of an
evolution strategy's update is that small. Here a value goes up with a chance equal to
its share of the way to the next step. Saved recipes depend on every constant here.
"""

import torch

from vllm.perturb.kernels.blocks import Block, name_key

_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread evenly.
_EXPONENT = 0x7F800000


def thresholds(
    block: Block, name: str, draw: int, device: torch.device
) -> torch.Tensor:
    """A number in [0, 1) for each element, from its index in the checkpoint."""

    def multiples(count: int, first: int, step: int) -> torch.Tensor:
        # Both the product and the sum below wrap, which takes them modulo 2**32.
        whole = torch.arange(count, device=device) * (step % 2**32) + first % 2**32
        return whole.int()

    start = block.index * _GOLDEN + name_key(f"{draw}:{name}")
    down = multiples(block.rows, start, block.index_stride * _GOLDEN)
    words = down[:, None] + multiples(block.cols, 0, _GOLDEN)
    return words.bitwise_right_shift_(8).bitwise_and_(0xFFFFFF).float().mul_(2**-24)


def round_by(
    exact: torch.Tensor, dtype: torch.dtype, thresholds: torch.Tensor
) -> torch.Tensor:
    """One of each float32's two neighbours in `dtype`, whose range it must be in."""
    limits = torch.finfo(dtype)
    step = (exact.view(torch.int32) & _EXPONENT).view(torch.float32)
    # The floor keeps the step itself a normal float32.
    step.clamp_(min=max(limits.smallest_normal, 2.0**-100)).mul_(limits.eps)
    steps = exact / step
    below = steps.floor()
    is_up = steps.sub_(below).gt_(thresholds)
    return below.add_(is_up).mul_(step).to(dtype)
