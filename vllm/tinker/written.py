"""A result's logprobs, written as JSON in turns, straight from the engine's arrays.

Lists of every token and logprob would hold the server while they are made, collected
and freed. An `orjson.Fragment` of several items stands in a list for all of them.
"""

import math
from collections.abc import Callable
from typing import Any

import orjson

from vllm.fork import pace
from vllm.fork.logprobs.rows import Rows
from vllm.logprobs import FlatLogprobs
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.tinker.schemas import Json, SampleRequest
from vllm.tinker.scores import FLOOR, PromptScores

_BLOCK = 128


def _positions(
    flat: FlatLogprobs, start: int, stop: int, least: float
) -> list[dict[int, float]]:
    """Each holds the actual token, and then the likeliest ones."""
    first, last = flat.start_indices[start], flat.end_indices[stop - 1]
    ids = flat.token_ids[first:last]
    values = [value if value > least else FLOOR for value in flat.logprobs[first:last]]
    width = len(ids) // (stop - start)
    return [
        dict(zip(ids[i : i + width], values[i : i + width], strict=True))
        for i in range(0, len(ids), width)
    ]


def _actual(position: dict[int, float]) -> float:
    return next(iter(position.values()))


def _likeliest(k: int) -> Callable[[dict[int, float]], Any]:
    return lambda position: sorted(position.items(), key=lambda pair: -pair[1])[:k]


async def _columns(
    rows: Any,
    start: int,
    readers: dict[str, Callable[[dict[int, float]], Any]],
    least: float,
) -> Json:
    """A list for each reader, with None for the positions before `start`.

    A logprob of `least` or less reads as the floor.
    """
    assert isinstance(rows, Rows)
    columns: Json = {name: [None] * start for name in readers}
    async for block in pace.blocks(len(rows) - start, _BLOCK):
        positions = _positions(
            rows.flat, start + block.start, start + block.stop, least
        )
        for name, read in readers.items():
            items = orjson.dumps([read(position) for position in positions])
            columns[name].append(orjson.Fragment(items[1:-1]))
    return columns


async def _choice(request: SampleRequest, output: CompletionOutput) -> Json:
    readers: Json = {"logprobs": _actual}
    if k := request.topk_sample_logprobs:
        readers["topk_logprobs"] = _likeliest(k)
    spans = output.weight_versions
    return {
        "finish_reason": output.finish_reason,
        "token_ids": output.token_ids,
        "weight_versions": spans and [vars(span) for span in spans],
        "logprobs": {"content": []},
        "written": await _columns(output.logprobs, 0, readers, FLOOR),
    }


async def reply(request: SampleRequest, output: RequestOutput) -> Json:
    """As from `/inference/v1/generate`, with the result's fields under "written"."""
    choices = [await _choice(request, each) for each in output.outputs]
    fields: Json = {}
    is_scored = output.prompt_logprobs or output.prompt_token_id_logprobs is not None
    if is_scored and all(each.finish_reason != "abort" for each in output.outputs):
        scores = PromptScores(request)
        fields = scores.of_targets(output.prompt_token_id_logprobs)
        readers: Json = {}
        if request.wants_prompt_logprobs:
            readers["prompt_logprobs"] = _actual
        if k := request.topk_prompt_logprobs:
            readers["topk_prompt_logprobs"] = _likeliest(k)
        if readers:
            start = scores.num_unscored
            fields |= await _columns(output.prompt_logprobs, start, readers, -math.inf)
    return {"choices": choices, "written": fields}
