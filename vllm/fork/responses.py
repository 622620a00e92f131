"""Let an error or an abort of a running request reach the caller of `/v1/responses`.

Upstream would break off a stream without a word, leave a response that runs in the
background queued for ever, and call an aborted one completed.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from openai.types.responses import ResponseErrorEvent

from vllm.entrypoints.openai.responses.protocol import (
    ResponsesRequest,
    ResponsesResponse,
)
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.entrypoints.serve.engine.protocol import ErrorInfo, ErrorResponse
from vllm.exceptions import GenerationError, VLLMError
from vllm.fork import aborts


class _Carrier(Exception):
    """Takes its cause past upstream's stream, which would crash on reporting it."""


async def _carrying_errors(results: AsyncIterator[Any]) -> AsyncIterator[Any]:
    try:
        async for result in results:
            yield result
    except GenerationError as error:
        raise _Carrier from error


class Responses(OpenAIServingResponses):
    def _fail(self, request: ResponsesRequest, error: Any) -> ErrorInfo:
        info = self.create_error_response(error).error
        stored = self.response_store.get(request.request_id)
        if stored is not None and stored.status != "cancelled":
            failure = {"code": str(info.code), "message": info.message}
            self.response_store[request.request_id] = stored.model_copy(
                update={"status": "failed", "error": failure}
            )
        return info

    async def responses_full_generator(
        self, *args: Any, **kwargs: Any
    ) -> ErrorResponse | ResponsesResponse:
        """Streamed requests end here too.

        Upstream's store holds the same response object, so it sees the new status.
        """
        response = await super().responses_full_generator(*args, **kwargs)
        if isinstance(response, ResponsesResponse) and aborts.was_aborted():
            response.status = "incomplete"
            if response.output and hasattr(last := response.output[-1], "status"):
                last.status = "incomplete"
        return response

    async def responses_stream_generator(  # type: ignore[override]
        self,
        request: ResponsesRequest,
        sampling_params: Any,
        results: AsyncIterator[Any],
        *args: Any,
        **kwargs: Any,
    ) -> AsyncGenerator[Any, None]:
        events = super().responses_stream_generator(
            request, sampling_params, _carrying_errors(results), *args, **kwargs
        )
        num_events = 0
        try:
            async with aclosing(events):
                async for event in events:
                    num_events += 1
                    yield event
        except (VLLMError, _Carrier) as error:
            is_carried = isinstance(error, _Carrier)
            info = self._fail(request, error.__cause__ if is_carried else error)
            yield ResponseErrorEvent(
                type="error",
                code=str(info.code),
                message=info.message,
                param=info.param,
                sequence_number=num_events,
            )

    async def _run_background_request(
        self, request: ResponsesRequest, *args: Any, **kwargs: Any
    ) -> None:
        try:
            await super()._run_background_request(request, *args, **kwargs)
        except VLLMError as error:
            self._fail(request, error)

    async def responses_background_stream_generator(
        self, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[Any, None]:
        events: Any = super().responses_background_stream_generator(*args, **kwargs)
        async with aclosing(events):
            async for event in events:
                yield event
                if event.type == "error":
                    return
