"""The handler of /cohere/v2/chat, with deferred logprobs. It needs Cohere's SDK."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vllm.entrypoints.cohere.protocol import CohereLogprobItem
from vllm.entrypoints.cohere.serving import CohereServingChatV2
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionLogProbs,
    ChatCompletionResponseChoice,
)
from vllm.fork.logprobs import stand_ins


class _Unwritten(ChatCompletionLogProbs):
    """Chat's logprobs, of which a stream needs none and a whole reply another shape."""

    _create: Callable[[slice], ChatCompletionLogProbs]


def _stand_in(key: int) -> list[CohereLogprobItem]:
    return [CohereLogprobItem(text=str(key), token_ids=[], logprobs=[])]


class Cohere(CohereServingChatV2):
    def _create_chat_logprobs(  # type: ignore[override]
        self, token_ids: Sequence[int], top_logprobs: Any, **options: Any
    ) -> ChatCompletionLogProbs:
        stock: Callable[..., ChatCompletionLogProbs] = super()._create_chat_logprobs
        create = partial(stock, **options)
        unwritten = _Unwritten()  # type: ignore[call-arg]
        unwritten._create = lambda block: create(token_ids[block], top_logprobs[block])
        return unwritten

    @staticmethod
    def _build_logprobs(
        choice: ChatCompletionResponseChoice,
    ) -> list[CohereLogprobItem] | None:
        unwritten, token_ids = choice.logprobs, choice.token_ids
        if not (isinstance(unwritten, _Unwritten) and token_ids):
            return None

        def items(block: slice) -> Any:
            part = {"logprobs": unwritten._create(block), "token_ids": token_ids[block]}
            return CohereServingChatV2._build_logprobs(choice.model_copy(update=part))

        return stand_ins.listed(len(token_ids), items, _stand_in)
