"""Sample inside the server, through the handler of `/inference/v1/generate`."""

import asyncio
from http import HTTPStatus
from itertools import count

from fastapi import Request

from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.exception_handling.error_response import (
    create_error_response,
)
from vllm.exceptions import GracefulHTTPError
from vllm.fork.access import Access, State
from vllm.fork.logprobs import deferred
from vllm.fork.logprobs.tokens import OutputRequest, Tokens
from vllm.logger import init_logger
from vllm.outputs import RequestOutput
from vllm.tinker import arrays, mapping
from vllm.tinker.errors import AbortedError, BrokenWeightsError, SampleError
from vllm.tinker.results import Call
from vllm.tinker.schemas import Json, SampleRequest
from vllm.utils import random_uuid

logger = init_logger(__name__)

# The handler prepares a call's samples without yielding, each with the whole prompt.
_MAX_CALL_SAMPLES = 64
_MAX_CALL_TOKENS = 2**18


def _error(reply: ErrorResponse) -> SampleError:
    is_broken = reply.error.message == State.MIXED.value
    kind = BrokenWeightsError if is_broken else SampleError
    return kind(reply.error.code, reply.error.message)


def _inner_request(raw_request: Request, request: SampleRequest) -> Request:
    """Carries the caller's tracing, priority and rank headers to the handler."""
    headers = raw_request.headers.mutablecopy()
    headers.update(request.headers)
    del headers["X-Request-Id"]  # Each call gets an id of its own.
    return Request({"type": "http", "headers": headers.raw})


class Sampler:
    def __init__(self, serving: Tokens) -> None:
        self._serving = serving
        self._engine = serving.engine_client
        self._turn = asyncio.Lock()

    async def check_model(self, name: str) -> None:
        probe = {"model": name, "token_ids": [0], "sampling_params": {}}
        reply = await self._serving._check_model(GenerateRequest.model_validate(probe))
        if reply is not None:
            raise _error(reply)

    def admit(self, request: SampleRequest) -> None:
        """Refuse the request whole, before any of its samples costs anything."""
        config = self._engine.vllm_config
        num_tokens, limit = request.prompt.num_tokens, config.model_config.max_model_len
        if num_tokens >= limit:
            raise SampleError(
                HTTPStatus.BAD_REQUEST,
                f"prompt: {num_tokens} tokens leave no room in a context of {limit}",
            )
        num_samples = mapping.num_computed(request)
        queue_size = config.scheduler_config.max_num_queued_reqs
        if queue_size is not None and num_samples > queue_size:
            raise SampleError(
                HTTPStatus.BAD_REQUEST,
                f"num_samples: more than --max-num-queued-reqs, {queue_size}",
            )
        self._check_admission(num_samples)

    async def sample(self, request: SampleRequest, raw_request: Request) -> Json:
        """Raises `SampleError` alone."""
        inner = _inner_request(raw_request, request)
        prefix = raw_request.headers.get("X-Request-Id") or random_uuid()
        indexes = count()
        max_n = min(
            self._engine.vllm_config.scheduler_config.max_num_seqs,
            _MAX_CALL_SAMPLES,
            max(1, _MAX_CALL_TOKENS // request.prompt.num_tokens),
        )

        async def generate(body: Json) -> Call:
            body["request_id"] = f"{prefix}-{next(indexes)}"
            # One call starts in each turn of the event loop, so /health gets its turns.
            # `pace` would miss the work, which follows an await inside the handler.
            async with self._turn:
                await asyncio.sleep(0)
            return arrays.call_of(await self._generate(body, inner))

        try:
            async with Access.of(self._engine).together():
                return await mapping.sample(request, generate, max_n)
        except AbortedError:
            # If a PoC round took the engine, say that: it is worth trying again later.
            self._check_admission(0)
            raise
        except SampleError:
            raise
        except Exception as error:
            failure = _error(create_error_response(error))
            if failure.status == HTTPStatus.INTERNAL_SERVER_ERROR:
                logger.exception("A sample failed.")
            raise failure from error

    def _check_admission(self, num_samples: int) -> None:
        try:
            self._engine.check_admission(num_samples)
        except GracefulHTTPError as error:
            raise _error(create_error_response(error)) from None

    async def _generate(self, body: Json, inner: Request) -> RequestOutput:
        request = OutputRequest.model_validate(body)
        with deferred.deferring():  # So that the logprobs stay in arrays.
            reply: object = await self._serving.serve_tokens(request, inner)
        if isinstance(reply, ErrorResponse):
            raise _error(reply)
        assert isinstance(reply, RequestOutput)
        return reply
