"""A nonce's input embeddings, described as slices of `gpu_random.normal`'s output.

The engine may cut a prompt into chunks. Spans let a kernel make one chunk without
making the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch


class Span(NamedTuple):
    """Elements `[begin, end)` of `normal(seed, length)`, written from `offset` on."""

    seed: int
    length: int
    begin: int
    end: int
    offset: int


def input_spans(
    seeds: Sequence[int], size: int, begin: int, end: int, offset: int = 0
) -> list[Span]:
    """Elements `[begin, end)` of an input of `size` elements, shared among `seeds`."""
    share = -(-size // len(seeds))
    spans = []
    for index, seed in enumerate(seeds):
        start = index * share
        length = min(share, size - start)
        low, high = max(begin, start), min(end, start + length)
        if low < high:
            spans.append(
                Span(seed, length, low - start, high - start, offset + low - begin)
            )
    return spans


def row_spans(rows: torch.Tensor, seeds: torch.Tensor, width: int) -> torch.Tensor:
    """A table of spans, made on the device, that fills each of `rows` from its seed."""
    widths = torch.full_like(rows, width)
    return torch.stack([seeds, widths, torch.zeros_like(rows), widths, rows * width], 1)
