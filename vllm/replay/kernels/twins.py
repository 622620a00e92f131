"""The network's sampling noise in plain torch, which defines the kernels' results.

It is what `exponential_` draws on a GPU from a seeded generator, once for each token of
an answer. The kernels differ from it only in the last bit of a logarithm.
"""

from typing import NamedTuple

import torch

from vllm.fork.philox import philox

LEAST_EXPONENTIAL = 2.0**-24
# Each takes about 100 bytes, and a GPU whose kernels fail their check runs the twins.
_DRAWS_AT_ONCE = 1 << 20


class Requests(NamedTuple):
    """What the noise needs to know of each request, indexed by the request's slot."""

    seeds: torch.Tensor  # int64
    temperatures: torch.Tensor  # float32; 0 means no noise
    prompt_lens: torch.Tensor  # int32


def exponentials(
    seeds: torch.Tensor, steps: torch.Tensor, tokens: torch.Tensor
) -> torch.Tensor:
    """The float32 draw of each token at that step of an answer, counted from 0."""
    word = philox(seeds, steps, tokens)[0]
    uniform = word.float() * 2.0**-32 + 2.0**-33
    is_near_one = uniform >= 1 - LEAST_EXPONENTIAL
    return torch.where(is_near_one, LEAST_EXPONENTIAL, -uniform.log())


def noise(
    tokens: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    requests: Requests,
) -> torch.Tensor:
    """What each row adds to the logits of `tokens`."""
    steps = positions + 1 - requests.prompt_lens[slots]
    drawn = exponentials(requests.seeds[slots, None], steps[:, None], tokens)
    return (-drawn.log()).masked_fill(requests.temperatures[slots, None] == 0, 0)


def draw(
    logits: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    requests: Requests,
) -> torch.Tensor:
    """The token that each row of processed logits samples.

    A row belongs to the request in `slots`, and follows the input at `positions`.
    """
    tokens = torch.arange(logits.shape[1], device=logits.device)

    def part(
        logits: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        return (logits.float() + noise(tokens, slots, positions, requests)).argmax(-1)

    size = max(1, _DRAWS_AT_ONCE // len(tokens))
    parts = logits.split(size), slots.split(size), positions.split(size)
    return torch.cat(list(map(part, *parts)))


def accept(
    drawn: torch.Tensor, inputs: torch.Tensor, first_rows: torch.Tensor, width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each request's drawn tokens, and how many of them stand.

    A request's rows begin at `first_rows`, and all but the first have a draft as their
    input. Its tokens stand up to the first that the next draft did not guess.
    """
    rows = first_rows[:-1, None] + torch.arange(width, device=drawn.device)
    ends, last = first_rows[1:, None], len(drawn) - 1
    sampled = drawn[rows.clamp(max=last)].masked_fill(rows >= ends, 0)
    is_guessed = (inputs[(rows + 1).clamp(max=last)] == sampled) & (rows + 1 < ends)
    return sampled, (1 + is_guessed.cumprod(1).sum(1)).int()
