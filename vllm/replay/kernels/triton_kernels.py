"""The kernels for GPUs. They also run on a CPU under `TRITON_INTERPRET=1`."""

import torch
import triton
import triton.language as tl

from vllm.replay.kernels.twins import LEAST_EXPONENTIAL, Requests

BLOCK = 1024
_LEAST = tl.constexpr(LEAST_EXPONENTIAL)


@triton.jit
def _exponential(seed: tl.tensor, step: tl.tensor, token: tl.tensor) -> tl.tensor:
    zero = tl.zeros(token.shape, tl.uint32)
    word, _, _, _ = tl.philox(
        seed, zero + step.to(tl.uint32), zero, token.to(tl.uint32), zero, 10
    )
    uniform = word.to(tl.float32) * 2.0**-32 + 2.0**-33
    return tl.where(uniform >= 1.0 - _LEAST, _LEAST, -tl.log(uniform))


@triton.jit(do_not_specialize=["size"])
def exponentials_kernel(
    out: tl.tensor,
    seeds: tl.tensor,
    steps: tl.tensor,
    tokens: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    seed, step = tl.load(seeds + at, inside, 0), tl.load(steps + at, inside, 0)
    tl.store(
        out + at, _exponential(seed, step, tl.load(tokens + at, inside, 0)), inside
    )


# A slice of a batch starts anywhere, and must not make Triton compile again.
@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def draw_kernel(
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    seeds: tl.tensor,
    temperatures: tl.tensor,
    prompt_lens: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The best token in one block of one row."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    tokens = first + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * stride + tokens, tokens < vocab_size, float("-inf"))
    scores = scores.to(tl.float32)
    # Among NaNs the best index could be any, even one past the vocabulary.
    scores = tl.where(scores == scores, scores, float("-inf"))
    slot = tl.load(slots + row)
    # After top-k or top-p, most blocks are masked whole and need no noise.
    if (tl.load(temperatures + slot) != 0) & (tl.max(scores) > float("-inf")):
        step = tl.load(positions + row) + 1 - tl.load(prompt_lens + slot)
        scores -= tl.log(_exponential(tl.load(seeds + slot), step, tokens))
    score, index = tl.max(scores, 0, return_indices=True)
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(best_scores + at, score)
    tl.store(best_tokens + at, first + index)


@triton.jit(do_not_specialize_on_alignment=["inputs", "first_rows"])
def accept_kernel(
    sampled: tl.tensor,
    num_sampled: tl.tensor,
    drawn: tl.tensor,
    inputs: tl.tensor,
    first_rows: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request, lane = tl.program_id(0), tl.arange(0, LANES)
    rows = tl.load(first_rows + request) + lane
    end = tl.load(first_rows + request + 1)
    tokens = tl.load(drawn + rows, rows < end, 0)
    drafts = tl.load(inputs + rows + 1, rows + 1 < end, -1)
    tl.store(sampled + request * WIDTH + lane, tokens, lane < WIDTH)
    tl.store(num_sampled + request, 1 + tl.min(tl.where(tokens != drafts, lane, LANES)))


def exponentials(
    seeds: torch.Tensor, steps: torch.Tensor, tokens: torch.Tensor
) -> torch.Tensor:
    inputs = [x.contiguous() for x in torch.broadcast_tensors(seeds, steps, tokens)]
    out = torch.empty_like(inputs[0], dtype=torch.float32)
    grid = (triton.cdiv(out.numel(), BLOCK),)
    exponentials_kernel[grid](out, *inputs, out.numel(), BLOCK)
    return out


def draw(
    logits: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    requests: Requests,
) -> torch.Tensor:
    num_rows, vocab_size = logits.shape
    grid = (num_rows, triton.cdiv(vocab_size, BLOCK))
    scores = logits.new_empty(grid, dtype=torch.float32)
    tokens = logits.new_empty(grid, dtype=torch.int64)
    rows = slots.contiguous(), positions.contiguous()
    draw_kernel[grid](
        scores, tokens, logits, *rows, *requests, logits.stride(0), vocab_size, BLOCK
    )
    return tokens.gather(1, scores.argmax(1, keepdim=True)).view(-1)


def accept(
    drawn: torch.Tensor, inputs: torch.Tensor, first_rows: torch.Tensor, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    num_requests = len(first_rows) - 1
    sampled = drawn.new_empty(num_requests, width)
    num_sampled = drawn.new_empty(num_requests, dtype=torch.int32)
    lanes = triton.next_power_of_2(width)
    accept_kernel[(num_requests,)](
        sampled, num_sampled, drawn, inputs, first_rows, width, lanes, num_warps=1
    )
    return sampled, num_sampled
