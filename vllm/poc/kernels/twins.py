"""Each kernel in plain torch. These define the results; the engine never runs them."""

from collections.abc import Sequence

import torch

from vllm.poc.gpu_random import normal
from vllm.poc.spans import Span

SUM_WIDTH = 256


def fill_normal(out: torch.Tensor, spans: Sequence[Span]) -> None:
    for seed, length, begin, end, offset in spans:
        values = normal(torch.tensor(seed, device=out.device), length)
        out.view(-1)[offset : offset + end - begin] = values[begin:end]


def fill_rows(out: torch.Tensor, rows: torch.Tensor, seeds: torch.Tensor) -> None:
    out[rows] = normal(seeds, out.shape[1]).to(out.dtype)


def _ordered_sum(x: torch.Tensor) -> torch.Tensor:
    """Sum the last axis in float32, in one order on every processor.

    Element `i` goes to running sum `i % SUM_WIDTH`; the upper half of the sums is then
    added to the lower until one is left.
    """
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % SUM_WIDTH))
    sums = padded.new_zeros(*x.shape[:-1], SUM_WIDTH)
    for block in padded.split(SUM_WIDTH, -1):
        sums += block
    while sums.shape[-1] > 1:
        lower, upper = sums.chunk(2, -1)
        sums = lower + upper
    return sums


def reflect(out: torch.Tensor, x: torch.Tensor, v: torch.Tensor) -> None:
    out.copy_(x - 2 * _ordered_sum(x * v).to(x.dtype) * v)
