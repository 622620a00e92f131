"""Give an answer that came in one piece its text, and stream it token by token.

The engine client would detokenise it all at once, and hold the server meanwhile. And
tool and reasoning parsers are written for small deltas, which callers expect too.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from vllm.fork import detokenizers, pace
from vllm.fork.logprobs.rows import LogprobRows
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike

_BLOCK = 128


def without_text(params: SamplingParams) -> SamplingParams:
    """What the engine is asked, if `add_text` is to finish its answer."""
    bare = copy(params)
    bare.detokenize, bare.stop, bare.flat_logprobs = False, [], True
    return bare


async def _detokenized(
    bare: CompletionOutput, detokenizer: Any, tokenizer: TokenizerLike | None
) -> CompletionOutput:
    num_tokens, texts, stop = len(bare.token_ids), [], None
    # Appending to a long text copies it, so keep only what a stop string may start in.
    num_open = max(map(len, detokenizer.stop), default=1)
    async for block in pace.blocks(num_tokens, _BLOCK):
        texts.append(detokenizer.output_text[:-num_open])
        detokenizer.output_text = detokenizer.output_text[-num_open:]
        is_stop_token = block.stop == num_tokens and bare.finish_reason == "stop"
        if stop := detokenizer.update(bare.token_ids[block], is_stop_token):
            break
    end = detokenizer.num_output_tokens()
    flat: Any = (
        bare.logprobs.flat if isinstance(bare.logprobs, LogprobRows) else bare.logprobs
    )
    logprobs: Any = LogprobRows(flat, tokenizer, 0, end)
    whole = replace(bare, text="".join([*texts, detokenizer.output_text]))
    whole.token_ids, whole.logprobs = bare.token_ids[:end], logprobs
    if stop:
        whole.finish_reason, whole.stop_reason = "stop", stop
        for span in whole.weight_versions or ():
            span.end = end
    return whole


async def add_text(
    result: RequestOutput, params: SamplingParams, tokenizer: TokenizerLike | None
) -> None:
    for index, bare in enumerate(result.outputs):
        detokenizer = detokenizers.following(result.prompt_token_ids, params, tokenizer)
        result.outputs[index] = await _detokenized(bare, detokenizer, tokenizer)


def _split(whole: CompletionOutput, detokenizer: Any) -> Iterator[CompletionOutput]:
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
        for whole in result.outputs:
            prompt_ids = result.prompt_token_ids
            detokenizer = detokenizers.following(prompt_ids, params, tokenizer)
            for delta in _split(whole, detokenizer):
                part = copy(result)
                part.outputs = [delta]
                is_last = delta.finished() and whole is result.outputs[-1]
                part.finished = result.finished and is_last
                yield part
                await pace.turn()
