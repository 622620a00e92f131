"""Stand-ins for the logprobs that the replies of several routes share."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from copy import copy
from typing import Any

from vllm.entrypoints.generate.base.serving import clamp_prompt_logprobs
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionLogProbs
from vllm.fork.logprobs import deferred
from vllm.fork.logprobs.rows import LogprobRows
from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput

FEW = 4
"""A stream's usual delta, drafts included, is quicker written than deferred."""


def listed(
    length: int, items: Callable[[slice], list[Any]], make: Callable[[int], list[Any]]
) -> list[Any]:
    """A list with an item for each position, or `make`'s stand-in for it."""
    if length <= FEW or not deferred.is_on():
        return items(slice(length))
    return deferred.later(make, deferred.Array(length, items))


def for_prompt(positions: Any) -> Any:
    if not isinstance(positions, LogprobRows):
        return positions

    def items(block: slice) -> Any:
        return clamp_prompt_logprobs(list(positions[block]))

    writer = deferred.Array(len(positions), items)
    return deferred.later(lambda key: [{key: Logprob(0.0)}], writer)


async def with_prompt_deferred(
    results: AsyncIterator[RequestOutput],
) -> AsyncGenerator[RequestOutput, None]:
    async for result in results:
        result = copy(result)
        result.prompt_logprobs = for_prompt(result.prompt_logprobs)
        yield result


def _chat_logprobs(key: int) -> ChatCompletionLogProbs:
    return ChatCompletionLogProbs.model_validate({"content": None, "key": key})


def for_answer(
    create: Callable[[Sequence[int], Any], Any],
    token_ids: Sequence[int],
    positions: Any,
    make: Callable[[int], Any] = _chat_logprobs,
) -> Any:
    """For `create(token_ids, positions)`, whose `content` has an item a token."""
    if len(token_ids) <= FEW or not deferred.is_on():
        return create(token_ids, positions)

    def items(block: slice) -> Any:
        return create(token_ids[block], positions[block]).content

    async def write() -> deferred.Writer:
        yield b'{"content":'
        async for piece in deferred.Array(len(token_ids), items):
            yield piece
        yield b"}"

    return deferred.later(make, write())
