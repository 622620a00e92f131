"""Stream an answer that came in one piece as if it had come token by token.

Tool and reasoning parsers are written for small deltas, and callers expect them.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.detokenizer import IncrementalDetokenizer


def _split(
    whole: CompletionOutput, detokenizer: IncrementalDetokenizer
) -> Iterator[CompletionOutput]:
    assert whole.logprobs is not None
    num_chars = 0
    for index, token_id in enumerate(whole.token_ids[:-1]):
        detokenizer.update([token_id], stop_terminated=False)
        text = detokenizer.get_next_output_text(finished=False, delta=True)
        num_chars += len(text)
        logprobs = whole.logprobs[index : index + 1]
        yield CompletionOutput(whole.index, text, [token_id], None, logprobs)
    last = {"token_ids": whole.token_ids[-1:], "logprobs": whole.logprobs[-1:]}
    yield replace(whole, text=whole.text[num_chars:], **last)  # type: ignore[arg-type]


async def token_by_token(
    results: AsyncIterator[RequestOutput],
    params: SamplingParams,
    tokenizer: TokenizerLike | None,
) -> AsyncGenerator[RequestOutput, None]:
    async for result in results:
        request: Any = SimpleNamespace(
            request_id=result.request_id,
            prompt_token_ids=result.prompt_token_ids,
            prompt_embeds=None,
            sampling_params=params,
        )
        for whole in result.outputs:
            detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
            for delta in _split(whole, detokenizer):
                part = copy(result)
                part.outputs = [delta]
                is_last = delta.finished() and whole is result.outputs[-1]
                part.finished = result.finished and is_last
                yield part
                await asyncio.sleep(0)  # A long answer must not hold up the server.
