"""The handlers of /v1/chat/completions and its batches, with deferred logprobs."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

from vllm.entrypoints.openai.chat_completion.batch_serving import OpenAIServingChatBatch
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionLogProbs,
    ChatCompletionRequest,
    ChatCompletionResponse,
)
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.fork.logprobs import stand_ins
from vllm.outputs import RequestOutput


class Chat(OpenAIServingChat):
    async def chat_completion_full_generator(  # type: ignore[override]
        self,
        request: ChatCompletionRequest,
        results: AsyncIterator[RequestOutput],
        *args: Any,
        **kwargs: Any,
    ) -> ErrorResponse | ChatCompletionResponse:
        return await super().chat_completion_full_generator(
            request, stand_ins.with_prompt_deferred(results), *args, **kwargs
        )

    def _create_chat_logprobs(  # type: ignore[override]
        self, token_ids: Sequence[int], top_logprobs: Any, **options: Any
    ) -> ChatCompletionLogProbs:
        create = partial(super()._create_chat_logprobs, **options)
        return stand_ins.for_answer(create, token_ids, top_logprobs)


class ChatBatch(Chat, OpenAIServingChatBatch):
    pass
