"""`/v1/responses`, with the status "incomplete" for a request that was aborted."""

from collections.abc import AsyncIterator
from typing import Any

from vllm.entrypoints.openai.responses.context import SimpleContext
from vllm.entrypoints.openai.responses.protocol import (
    ResponsesRequest,
    ResponsesResponse,
)
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.fork import aborts
from vllm.fork.response_errors import ReportingErrors
from vllm.sampling_params import SamplingParams


def _was_aborted(context: Any) -> bool:
    if isinstance(context, SimpleContext):
        return context.last_output is not None and aborts.was_aborted(
            context.last_output
        )
    return context.finish_reason == "abort"


class Responses(ReportingErrors):
    async def responses_full_generator(
        self,
        request: ResponsesRequest,
        sampling_params: SamplingParams,
        result_generator: AsyncIterator[Any],
        context: Any,
        *args: Any,
        **kwargs: Any,
    ) -> ErrorResponse | ResponsesResponse:
        """Streamed requests end here too.

        Upstream's store holds the same response object, so it sees the new status.
        """
        response = await super().responses_full_generator(
            request, sampling_params, result_generator, context, *args, **kwargs
        )
        if isinstance(response, ResponsesResponse) and _was_aborted(context):
            response.status = "incomplete"
            if response.output and hasattr(last := response.output[-1], "status"):
                last.status = "incomplete"
        return response
