"""A 16-bit linear layer for processors without 16-bit arithmetic.

Torch's own is several times slower there than float32. This one converts both operands
to float32, and like torch's it sums in float32 and rounds once. It keeps no copy of the
weights, so it sees any change to them.
"""

import torch
from torch.nn.functional import linear

from vllm.utils.torch_utils import direct_register_custom_op

# With fewer rows, widening the weights costs more than it saves.
_MIN_ROWS = 4
# The weights are widened in slices that stay in cache, which also bounds their memory.
_WEIGHTS_PER_SLICE = 1 << 21


def _widened_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    if x.numel() < _MIN_ROWS * x.shape[-1]:
        return linear(x, weight, bias)
    wide, out = x.float(), _empty_result(x, weight, bias)
    step = max(1, _WEIGHTS_PER_SLICE // weight.shape[1])
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        wide_bias = None if bias is None else bias[part].float()
        out[..., part] = linear(wide, weight[part].float(), wide_bias)
    return out


def _empty_result(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


# This is a custom op because a compiled graph would keep the `_MIN_ROWS` branch that it
# saw when traced.
direct_register_custom_op(
    "widened_linear", _widened_linear, fake_impl=_empty_result, dispatch_key="CPU"
)
widened_linear = torch.ops.vllm.widened_linear
