"""The tables that tell the kernels of low-rank noise where each matrix lies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch


class Segment(NamedTuple):
    """The part of a layer's weight that comes from one matrix of the checkpoint.

    It reads `in_count` inputs from `in_at`, whose signs begin at `in_index`, and writes
    outputs likewise. `side` is the side of that matrix along which the outputs lie.
    """

    name: int
    side: int
    in_at: int
    in_count: int
    in_index: int
    out_at: int
    out_count: int
    out_index: int


def segment_table(
    experts: Sequence[Sequence[Segment]], num_outputs: int, num_inputs: int
) -> torch.Tensor:
    """Each expert's segments, checked and padded. A dense layer is one expert."""
    table = np.zeros((len(experts), max(map(len, experts)), len(Segment._fields)), int)
    for rows, segments in zip(table, experts, strict=True):
        end = 0
        for place, segment in enumerate(sorted(segments, key=lambda s: s.out_at)):
            # Segments run side by side on a GPU, so no two may share an output.
            if min(segment[1:]) < 0 or segment.out_at < end:
                raise ValueError(f"{segment} overlaps another")
            end = segment.out_at + segment.out_count
            if end > num_outputs or segment.in_at + segment.in_count > num_inputs:
                raise ValueError(f"{segment} exceeds {num_outputs} by {num_inputs}")
            rows[place] = segment
    return torch.from_numpy(table)
