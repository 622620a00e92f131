"""A sample request as calls of `/inference/v1/generate`, for the route and the client.

A call's `n` cannot exceed the server's `--max-num-seqs`. The client does not know that,
and makes a call per sample. The samples are the same however they are grouped.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from vllm.tinker import results
from vllm.tinker.results import Call
from vllm.tinker.schemas import MAX_SAMPLES, Json, SampleRequest
from vllm.tinker.scores import PromptScores

GENERATE_PATH = "/inference/v1/generate"

_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15


def sample_seed(seed: int, index: int) -> int:
    """The engine's seed for one sample, in [0, 2**32) so that any server takes it.

    Fibonacci hashing keeps nearby seeds as far apart as they can be, and a request's
    samples count up from there, as those of a call do in the engine.
    """
    return (seed * _GOLDEN_RATIO_64 % 2**64 * (2**32 - MAX_SAMPLES) >> 64) + index


def fresh_seed() -> int:
    """Left to themselves, all fresh servers would draw the same seeds."""
    return secrets.randbits(64)


def num_computed(request: SampleRequest) -> int:
    """Greedy samples are all alike, so one stands for the rest."""
    return request.num_samples if request.sampling_params.temperature else 1


def generate_bodies(request: SampleRequest, max_n: int = 1) -> list[Json]:
    given = request.sampling_params
    stops = [*(given.stop or ()), *given.stop_strings, *given.stop_tokens]
    strings = [stop for stop in stops if isinstance(stop, str)]
    shared = {
        "temperature": given.temperature,
        "top_k": given.top_k,
        "top_p": given.top_p,
        "max_tokens": given.max_tokens,
        "logprobs": request.topk_sample_logprobs,
        "stop": strings,
        "stop_token_ids": [stop for stop in stops if isinstance(stop, int)],
        "ignore_eos": given.stop == [],
        "detokenize": bool(strings),
        # A stop string may be, or hold, a special token such as "<|im_end|>".
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
    }
    tokens = request.prompt.joined()
    seed = fresh_seed() if given.seed is None else given.seed
    bodies = []
    index, total = 0, num_computed(request)
    while index < total:
        params = dict(shared)
        n = min(max_n, total - index)
        if not index and (scoring := PromptScores(request).params()):
            n = 1  # Each sample of the call would score the prompt again.
            params |= scoring
        params |= {"n": n, "seed": sample_seed(seed, index)}
        index += n
        bodies.append(
            {"model": request.model, "token_ids": tokens, "sampling_params": params}
        )
    return bodies


async def sample(
    request: SampleRequest, generate: Callable[[Json], Awaitable[Call]], max_n: int = 1
) -> Json:
    """Make the calls at once. The first to fail cancels the others."""
    result: Json = {
        "type": "sample",
        "sequences": [],
        "prompt_logprobs": None,
        "topk_prompt_logprobs": None,
    }
    bodies = generate_bodies(request, max_n)

    async def sequences_of(body: Json) -> list[Json]:
        call = await generate(body)
        sequences = [
            await results.sequence(request, c, call.pack) for c in call.choices
        ]
        if body is bodies[0]:
            result.update(await results.prompt_fields(request, call))
        return sequences

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(sequences_of(body)) for body in bodies]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    computed = [sequence for task in tasks for sequence in task.result()]
    for sequence in computed * (request.num_samples // len(computed)):
        # Copies, since a caller may edit one of several greedy samples.
        result["sequences"].append({k: v[:] for k, v in sequence.items()})
    return result
