"""The fields of a result, from what one call of the engine gave.

The client reads a `Call` from a server's JSON, and the server from the engine's arrays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Protocol

import numpy as np

from vllm.fork import pace
from vllm.tinker.errors import AbortedError, SampleError
from vllm.tinker.schemas import Json, SampleRequest
from vllm.tinker.scores import PromptScores

_BLOCK = 128

Position = dict[int, float]
"""Logprobs by token: the actual one, however unlikely, and then the likeliest ones."""
Pack = Callable[[list[Any]], list[Any]]
"""Gives the form in which a block of a column's items is kept."""
_Reader = Callable[[Position], Any]


class Positions(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, block: slice, /) -> list[Position]: ...


@dataclass(frozen=True)
class Choice:
    finish_reason: str | None
    tokens: list[int]
    positions: Positions
    weight_versions: list[Json] | None


@dataclass(frozen=True)
class Call:
    choices: list[Choice]
    prompt: Positions
    """Those before `PromptScores.num_unscored` are never read."""
    target_scores: np.ndarray | None
    pack: Pack = list


def _actual(position: Position) -> float:
    return next(iter(position.values()))


def _likeliest(k: int) -> _Reader:
    def read(position: Position) -> list[list[float]]:
        pairs = sorted(position.items(), key=lambda pair: -pair[1])
        return [[token, logprob] for token, logprob in pairs[:k]]

    return read


async def _columns(
    positions: Positions, start: int, readers: dict[str, _Reader], pack: Pack
) -> Json:
    """A list for each reader, with None for the positions before `start`."""
    columns: Json = {name: [None] * start for name in readers}
    async for block in pace.blocks(len(positions) - start, _BLOCK):
        part = positions[start + block.start : start + block.stop]
        for name, read in readers.items():
            columns[name] += pack([read(position) for position in part])
    return columns


async def sequence(request: SampleRequest, choice: Choice, pack: Pack) -> Json:
    reason = choice.finish_reason
    if reason == "abort":
        raise AbortedError
    if reason not in ("stop", "length"):
        raise SampleError(
            HTTPStatus.INTERNAL_SERVER_ERROR, f"the sample ended with {reason!r}"
        )
    readers: dict[str, _Reader] = {"logprobs": _actual}
    if k := request.topk_sample_logprobs:
        readers["topk_logprobs"] = _likeliest(k)
    fields = await _columns(choice.positions, 0, readers, pack)
    if request.return_weight_versions:
        fields["weight_versions"] = choice.weight_versions
    return {"tokens": choice.tokens, "stop_reason": reason} | fields


async def prompt_fields(request: SampleRequest, call: Call) -> Json:
    """`call` is the one that was made with `PromptScores.params`."""
    scores = PromptScores(request)
    fields = scores.of_targets(call.target_scores)
    readers: dict[str, _Reader] = {}
    if request.wants_prompt_logprobs:
        readers["prompt_logprobs"] = _actual
    if k := request.topk_prompt_logprobs:
        readers["topk_prompt_logprobs"] = _likeliest(k)
    if readers:
        fields |= await _columns(call.prompt, scores.num_unscored, readers, call.pack)
    return fields
