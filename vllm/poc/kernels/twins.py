"""Each kernel's twin: the plain-torch function that defines its result."""

from collections.abc import Callable, Sequence
from functools import cache

import torch

from vllm.poc import chain, projection
from vllm.poc.chain import Salt
from vllm.poc.gpu_random import mix, normal, normal_part
from vllm.poc.spans import Span
from vllm.poc.tables import KEEP_LOGITS, Seed

SUM_WIDTH = 256
# These bound memory, since there is an int64 hash for every dimension of every row.
ROWS_SCORED_AT_ONCE = 1024
NORMALS_AT_ONCE = 1 << 22
# The CPU flavour runs the twin `route` for every gate of every decode step.
_routing_table = cache(chain.routing_table)


def fill_normal(out: torch.Tensor, spans: Sequence[Span]) -> None:
    for seed, length, begin, end, offset in spans:
        for start in range(begin, end, NORMALS_AT_ONCE):
            part = range(start, min(start + NORMALS_AT_ONCE, end))
            values = normal_part(torch.tensor(seed, device=out.device), length, part)
            out.view(-1)[offset + start - begin :][: len(part)] = values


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


def _reflected(x: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return x - 2 * _ordered_sum(x * v).to(x.dtype) * v


def reflect(out: torch.Tensor, x: torch.Tensor, v: torch.Tensor) -> None:
    out.copy_(_reflected(x, v))


def reflect_add(
    total: torch.Tensor,
    normed: torch.Tensor | None,
    x: torch.Tensor,
    residual: torch.Tensor,
    v: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
) -> None:
    """The norm rounds as upstream's CUDA kernel does: the sum, and then its result."""
    total.copy_(_reflected(x, v) + _reflected(residual, v))
    if normed is not None and weight is not None:
        wide = total.float()
        mean = _ordered_sum(wide * wide) / wide.shape[-1]
        normed.copy_(wide * (1 / (mean + eps).sqrt()) * weight)


def reflect_mix(
    x: torch.Tensor,
    streams: torch.Tensor,
    v: torch.Tensor,
    post: torch.Tensor,
    comb: torch.Tensor,
) -> None:
    """The mix is summed in float32, in the order of upstream's kernel."""
    mixed = post * _reflected(x, v).unsqueeze(1)
    for index, stream in enumerate(_reflected(streams, v).unbind(1)):
        mixed += comb[:, index, :, None] * stream.unsqueeze(1)
    streams.copy_(mixed)


def feed(
    embeddings: torch.Tensor | None,
    token_ids: torch.Tensor | None,
    routes: torch.Tensor | None,
    rows: torch.Tensor,
    points: torch.Tensor,
    seeds: torch.Tensor,
    vocab_size: int,
    fill_rows: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None] = fill_rows,
) -> None:
    slots, steps, positions = rows.long().unbind(-1)
    padding, past_prompt = slots < 0, steps > 0
    base = seeds[slots, Seed.BASE]
    if embeddings is not None:
        [fed] = torch.where(past_prompt)
        if len(fed):
            chained = chain.step_seeds(base[fed], points[fed], steps[fed], Salt.INPUT)
            fill_rows(embeddings, fed, chained)
        embeddings.index_fill_(0, torch.where(padding)[0], 0)
    if token_ids is not None:
        chained = chain.step_seeds(base, points, steps, Salt.TOKEN)
        hashes = mix(
            torch.where(past_prompt, 0, positions),
            torch.where(past_prompt, chained, seeds[slots, Seed.TOKEN]),
        )
        token_ids.copy_(torch.where(padding, 0, hashes % vocab_size))
    if routes is not None:
        steps = steps.unsqueeze(-1)
        hashes = mix(steps, seeds[slots, Seed.REST : Seed.REST + routes.shape[1]])
        routes.copy_(torch.where(steps < 0, KEEP_LOGITS, hashes))


def route(
    out: torch.Tensor,
    logits: torch.Tensor,
    hashes: torch.Tensor,
    width: int,
    top_k: int,
) -> None:
    table = _routing_table(width, top_k).to(logits)
    keeps = (hashes == KEEP_LOGITS).unsqueeze(-1)
    out.copy_(logits)
    out[:, :width] = torch.where(keeps, logits[:, :width], table[hashes % width])


def project(out: torch.Tensor, states: torch.Tensor, seeds: torch.Tensor) -> None:
    out.copy_(projection.project(states, seeds[:, 0], seeds[:, 1:]))


def score(
    tokens: torch.Tensor,
    margins: torch.Tensor,
    hidden: torch.Tensor,
    scored: torch.Tensor,
    points: torch.Tensor,
    seeds: torch.Tensor,
    codebook: torch.Tensor,
) -> None:
    size = ROWS_SCORED_AT_ONCE
    for out, some in zip(tokens.split(size), scored.split(size), strict=True):
        rows, slots, steps, claimed = some.long().unbind(-1)
        base, first = seeds[slots, Seed.BASE], seeds[slots, Seed.PICK]
        chained = chain.step_seeds(base, points[rows], steps, Salt.PICK)
        picks = torch.where(steps > 0, chained, first)
        scores = chain.scores(hidden[rows], picks, codebook)
        best = scores.amax(-1)
        own = torch.where(best.isfinite(), scores.argmax(-1), chain.NOT_FINITE)
        out.copy_(torch.where(claimed < 0, own, claimed))
        theirs = scores.gather(-1, claimed.clamp(min=0).unsqueeze(-1)).squeeze(-1)
        margins[slots, steps] = best - theirs
