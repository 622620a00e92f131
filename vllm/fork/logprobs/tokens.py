"""The handler of /inference/v1/generate, with deferred logprobs."""

from collections.abc import AsyncGenerator, Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionLogProbs
from vllm.entrypoints.scale_out.token_in_token_out.protocol import (
    GenerateLogProbs,
    GenerateLogProbsContent,
    GenerateRequest,
)
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.fork import pace
from vllm.fork.logprobs import stand_ins
from vllm.fork.logprobs.rows import LogprobRows
from vllm.outputs import RequestOutput


class OutputRequest(GenerateRequest):
    """From a caller in this process, which gets the engine's output for a reply."""


def _id_logprobs(key: int) -> GenerateLogProbs:
    return GenerateLogProbs(content=[GenerateLogProbsContent(token_id=key, logprob=0)])


async def _flattened(
    results: AsyncGenerator[RequestOutput, None],
) -> AsyncGenerator[RequestOutput, None]:
    """Upstream writes the ids in `FlatLogprobs` quickly, and in turns of its own."""
    async for result in results:
        result.outputs = [
            replace(output, logprobs=output.logprobs.flat)
            if isinstance(output.logprobs, LogprobRows)
            else output
            for output in result.outputs
        ]
        await pace.turn()
        yield result


class Tokens(ServingTokens):
    draw_seed: Callable[[], int] | None = None
    """If set, it seeds the requests that bring no seed."""

    async def serve_tokens(
        self, request: GenerateRequest, raw_request: Any = None
    ) -> Any:
        if self.draw_seed is not None and request.sampling_params.seed is None:
            request.sampling_params.seed = self.draw_seed()
        return await super().serve_tokens(request, raw_request)

    async def serve_tokens_full_generator(  # type: ignore[override]
        self,
        request: GenerateRequest,
        results: AsyncGenerator[RequestOutput, None],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        respond = super().serve_tokens_full_generator
        if not isinstance(request, OutputRequest):
            if request.output_mode == "tokens":
                results = _flattened(results)
            results = stand_ins.with_prompt_deferred(results)
            return await respond(request, results, *args, **kwargs)

        # Upstream still checks and logs the output, but is spared its scores.
        *_, final = [result async for result in results]
        bare, params = copy(final), copy(request.sampling_params)
        bare.prompt_logprobs = bare.prompt_token_id_logprobs = params.logprobs = None

        async def again() -> AsyncGenerator[RequestOutput, None]:
            yield bare

        request = request.model_copy(update={"sampling_params": params})
        await pace.turn()
        await respond(request, again(), *args, **kwargs)
        return final

    def _create_text_logprobs(  # type: ignore[override]
        self, token_ids: Sequence[int], top_logprobs: Any, **options: Any
    ) -> ChatCompletionLogProbs:
        create = partial(super()._create_text_logprobs, **options)
        return stand_ins.for_answer(create, token_ids, top_logprobs)

    def _create_tokens_logprobs(
        self, token_ids: Sequence[int], top_logprobs: Any
    ) -> GenerateLogProbs:
        create = super()._create_tokens_logprobs
        return stand_ins.for_answer(create, token_ids, top_logprobs, _id_logprobs)
