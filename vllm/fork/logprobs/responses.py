"""The handler of /v1/responses, with deferred logprobs."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

from openai.types.responses.response_output_text import Logprob

from vllm import envs
from vllm.entrypoints.openai.responses.context import HarmonyContext, SimpleContext
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.streaming_events import _to_stream_logprobs
from vllm.fork import responses
from vllm.fork.logprobs import contexts, deferred, stand_ins
from vllm.fork.logprobs.rows import LogprobRows
from vllm.outputs import CompletionOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams


def _stand_in(key: int) -> list[Logprob]:
    return [Logprob(token=str(key), bytes=[], logprob=0.0, top_logprobs=[])]


def _delta_stand_in(key: int) -> list[Any]:
    return _to_stream_logprobs(_stand_in(key))


class _Messages:
    """Adds logprobs to the events of a stream that upstream made without any."""

    def __init__(self, create: Callable[[Sequence[int], Any], list[Logprob]]) -> None:
        self._create = create
        # For each message, its tokens and their positions in the whole answer.
        self._token_ids: dict[str, list[int]] = defaultdict(list)
        self._positions: dict[str, list[int]] = defaultdict(list)
        self._answer: Sequence[Any] = ()

    def fill(self, event: Any, output: CompletionOutput) -> None:
        if event.type == "response.output_text.delta":
            self._fill_delta(event, output.token_ids, output.logprobs)
        elif event.type == "response.content_part.done":
            self._fill_parts(event.item_id, [event.part])
        elif event.type == "response.output_item.done":
            self._fill_parts(event.item.id, getattr(event.item, "content", None))
        elif event.type in ("response.completed", "response.incomplete"):
            for item in event.response.output:
                self._fill_parts(item.id, getattr(item, "content", None))

    def _fill_delta(self, event: Any, token_ids: Sequence[int], rows: Any) -> None:
        self._answer = LogprobRows(rows.flat, rows.tokenizer)
        self._token_ids[event.item_id] += token_ids
        self._positions[event.item_id] += range(rows.start, rows.start + len(rows))

        def items(block: slice) -> list[Any]:
            return _to_stream_logprobs(self._create(token_ids[block], rows[block]))

        event.logprobs = stand_ins.listed(len(token_ids), items, _delta_stand_in)

    def _fill_parts(self, item_id: str, parts: Any) -> None:
        if token_ids := self._token_ids.get(item_id):
            positions = self._positions[item_id]

            def items(block: slice) -> list[Logprob]:
                rows = [self._answer[position] for position in positions[block]]
                return self._create(token_ids[block], rows)

            for part in parts:
                part.logprobs = stand_ins.listed(len(token_ids), items, _stand_in)


class Responses(responses.Responses):
    async def create_responses(self, request: ResponsesRequest, *args: Any) -> Any:
        if envs.VLLM_ENABLE_RESPONSES_API_STORE and request.store:
            deferred.keep()
        return await super().create_responses(request, *args)

    def _prepare(
        self, request: ResponsesRequest, params: SamplingParams, context: Any
    ) -> bool:
        """Call it before the first output. True if the context will keep none."""
        if not (deferred.is_on() and request.is_include_output_logprobs()):
            return False
        if isinstance(context, HarmonyContext):
            # A whole answer is then parsed as it arrives, as a stream is.
            params.output_kind = RequestOutputKind.DELTA
        return isinstance(context, SimpleContext)

    def _create_response_logprobs(
        self, token_ids: Sequence[int], logprobs: Any, *args: Any, **kwargs: Any
    ) -> list[Logprob]:
        create = super()._create_response_logprobs
        if not isinstance(logprobs, LogprobRows):
            return create(token_ids, logprobs, *args, **kwargs)

        def items(block: slice) -> list[Logprob]:
            return create(token_ids[block], logprobs[block], *args, **kwargs)

        return stand_ins.listed(len(token_ids), items, _stand_in)

    def _create_harmony_logprobs(self, entries: Any, *args: Any) -> Any:
        create = super()._create_harmony_logprobs

        def items(block: slice) -> Any:
            return create(contexts.decoded(entries[block]), *args)

        if isinstance(entries, contexts.Message):
            return stand_ins.listed(len(entries), items, _stand_in)
        return items(slice(None))

    async def responses_full_generator(
        self,
        request: ResponsesRequest,
        sampling_params: SamplingParams,
        result_generator: AsyncIterator[Any],
        context: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._prepare(request, sampling_params, context)
        return await super().responses_full_generator(
            request, sampling_params, result_generator, context, *args, **kwargs
        )

    async def responses_stream_generator(
        self,
        request: ResponsesRequest,
        sampling_params: SamplingParams,
        results: AsyncIterator[Any],
        context: Any,
        model_name: str,
        tokenizer: Any,
        *args: Any,
    ) -> AsyncGenerator[Any, None]:
        messages = None
        is_unkept = self._prepare(request, sampling_params, context)
        # Upstream hides the logprobs along with the reasoning.
        if is_unkept and (request.include_reasoning or context.response_parser is None):
            create = partial(
                super()._create_response_logprobs,
                tokenizer=tokenizer,
                top_logprobs=request.top_logprobs,
            )
            messages = _Messages(create)
            request = request.model_copy(update={"include": None})
        events = super().responses_stream_generator(
            request, sampling_params, results, context, model_name, tokenizer, *args
        )
        async for event in events:
            if messages is not None and context.last_output is not None:
                messages.fill(event, context.last_output.outputs[0])
            yield event
