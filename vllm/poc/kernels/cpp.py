"""The kernels of `csrc/cpu`, which the CPU flavour installs.

Launching an operator costs little on a CPU, so the small kernels are not fused there:
they run as their plain-torch twins.
"""

from collections.abc import Sequence
from functools import partial

import torch

from vllm.fork.kernels import load_cpp
from vllm.poc.kernels import twins
from vllm.poc.spans import Span, row_spans

load_cpp()


def fill_normal(out: torch.Tensor, spans: Sequence[Span]) -> None:
    torch.ops.poc.fill_normal(out, torch.tensor(spans, dtype=torch.int64))


def fill_rows(out: torch.Tensor, rows: torch.Tensor, seeds: torch.Tensor) -> None:
    torch.ops.poc.fill_normal(out, row_spans(rows, seeds, out.shape[1]))


def reflect(out: torch.Tensor, x: torch.Tensor, v: torch.Tensor) -> None:
    torch.ops.poc.reflect(out, x, v)


feed = partial(twins.feed, fill_rows=fill_rows)
reflect_add, reflect_mix = twins.reflect_add, twins.reflect_mix
route, project, score = twins.route, twins.project, twins.score
