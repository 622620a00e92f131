"""A sample request as calls of `/inference/v1/generate`, for the route and the client.

Each sample is a call of its own. Upstream's `n` cannot exceed `--max-num-seqs`, which a
client does not know, and it scores the prompt once per sample.
"""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from vllm.tinker.errors import AbortedError, SampleError
from vllm.tinker.schemas import SampleRequest

GENERATE_PATH = "/inference/v1/generate"

Json = dict[str, Any]

_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15


def sample_seed(seed: int, index: int) -> int:
    """The engine's seed for one sample, in [0, 2**32) so that any server takes it.

    Fibonacci hashing keeps nearby seeds as far apart as they can be, and a request's
    samples count up from there.
    """
    return ((seed * _GOLDEN_RATIO_64 >> 32) + index) % 2**32


def num_calls(request: SampleRequest) -> int:
    """Greedy samples are all alike, so one stands for the rest."""
    return request.num_samples if request.sampling_params.temperature else 1


def generate_bodies(request: SampleRequest) -> list[Json]:
    given = request.sampling_params
    stops = [*(given.stop or ()), *given.stop_strings, *given.stop_tokens]
    strings = [stop for stop in stops if isinstance(stop, str)]
    shared = {
        "temperature": given.temperature,
        "top_k": given.top_k,
        "top_p": given.top_p,
        "max_tokens": given.max_tokens,
        "logprobs": 0,
        "stop": strings,
        "stop_token_ids": [stop for stop in stops if isinstance(stop, int)],
        "ignore_eos": given.stop == [],
        "detokenize": bool(strings),
        # A stop string may be, or hold, a special token such as "<|im_end|>".
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
    tokens = request.prompt.joined()
    bodies = []
    for index in range(num_calls(request)):
        params = dict(shared)
        if given.seed is not None:
            params["seed"] = sample_seed(given.seed, index)
        if not index and (
            request.wants_prompt_logprobs or request.topk_prompt_logprobs
        ):
            params["prompt_logprobs"] = request.topk_prompt_logprobs
        bodies.append(
            {"model": request.model, "token_ids": tokens, "sampling_params": params}
        )
    return bodies


def _sequence(reply: Json) -> Json:
    [choice] = reply["choices"]
    reason = choice["finish_reason"]
    if reason == "abort":
        raise AbortedError
    if reason not in ("stop", "length"):
        raise SampleError(
            HTTPStatus.INTERNAL_SERVER_ERROR, f"the sample ended with {reason!r}"
        )
    return {
        "tokens": choice["token_ids"],
        "logprobs": [entry["logprob"] for entry in choice["logprobs"]["content"]],
        "stop_reason": reason,
    }


def _top(row: Json, k: int) -> list[list[Any]]:
    """The row holds the prompt's own token too, however unlikely."""
    pairs = [[int(token), entry["logprob"]] for token, entry in row.items()]
    return sorted(pairs, key=lambda pair: -pair[1])[:k]


async def sample(
    request: SampleRequest, generate: Callable[[Json], Awaitable[Json]]
) -> Json:
    """Make the calls at once. The first to fail cancels the others."""
    result: Json = {
        "type": "sample",
        "sequences": [],
        "prompt_logprobs": None,
        "topk_prompt_logprobs": None,
    }

    async def call(body: Json) -> Json:
        reply = await generate(body)
        sequence = _sequence(reply)
        if "prompt_logprobs" not in body["sampling_params"]:
            return sequence
        # Nothing predicts the first token.
        rows = reply["prompt_logprobs"][1:]
        if request.wants_prompt_logprobs:
            scored = zip(rows, body["token_ids"][1:], strict=True)
            values = (row[str(token)]["logprob"] for row, token in scored)
            result["prompt_logprobs"] = [None, *values]
        if k := request.topk_prompt_logprobs:
            result["topk_prompt_logprobs"] = [None, *(_top(row, k) for row in rows)]
        return sequence

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call(body)) for body in generate_bodies(request)]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    for task in tasks * (request.num_samples // len(tasks)):
        # Copies, since a caller may edit one of several greedy samples.
        result["sequences"].append({k: v[:] for k, v in task.result().items()})
    return result
