"""`POST /sample`, and what else `--enable-tinker` adds to the app."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from vllm.entrypoints.scale_out.token_in_token_out import api_router as upstream
from vllm.entrypoints.serve.exception_handling.error_response import (
    create_error_response,
)
from vllm.entrypoints.serve.utils.api_utils import load_aware_call, with_cancellation
from vllm.tinker import bodies, sdk_routes, wire
from vllm.tinker.errors import SampleError
from vllm.tinker.futures import Futures
from vllm.tinker.mapping import GENERATE_PATH, fresh_seed, sample_seed
from vllm.tinker.sampler import Sampler
from vllm.tinker.schemas import SampleRequest
from vllm.tinker.sessions import Sessions

router = APIRouter(tags=["Tinker"])


@with_cancellation
@load_aware_call
async def _sample(body: SampleRequest, request: Request) -> Response:
    sampler: Sampler = request.app.state.tinker_sampler
    sampler.admit(body)
    result = await sampler.sample(body, request)
    text = await asyncio.to_thread(wire.to_json, result)
    return Response(text, media_type="application/json")


@router.post("/sample", openapi_extra=SampleRequest.reader().openapi)
async def sample(request: Request) -> Response:
    """Sample continuations of a prompt of token ids, with their logprobs."""
    return await _sample(await bodies.read(request, SampleRequest), request)


async def _error_reply(_: Request, error: Exception) -> Response:
    assert isinstance(error, SampleError)
    status = HTTPStatus(error.status)
    reply = create_error_response(error.message, status.phrase, status)
    return JSONResponse(reply.model_dump(), status)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    serving = getattr(app.state, "serving_tokens", None)
    if serving is None:
        raise ValueError("--enable-tinker needs a model that generates text")
    serving.draw_seed = lambda: sample_seed(fresh_seed(), 0)
    app.state.tinker_sampler = Sampler(serving)
    sessions = app.state.tinker_sessions = Sessions(Futures())
    sweeper = asyncio.create_task(sessions.sweep_for_ever())
    try:
        yield
    finally:
        sweeper.cancel()
        sessions.close()


def _open_generate(app: FastAPI) -> None:
    """Serve upstream's token-in, token-out route, which the client samples through.

    Without --enable-scale-out, upstream refuses every path of that flag. Only this one
    is opened, because sampling needs neither rendering nor aborting by id.
    """
    [route] = [r for r in upstream.router.routes if _path(r) == GENERATE_PATH]
    app.router.routes[:] = [
        route if _path(old) == GENERATE_PATH else old for old in app.router.routes
    ]


def _path(route: object) -> str | None:
    return getattr(route, "path", None)


def attach(app: FastAPI) -> None:
    _open_generate(app)
    app.include_router(APIRouter(lifespan=_lifespan))
    app.include_router(router)
    app.include_router(sdk_routes.router)
    app.add_exception_handler(SampleError, _error_reply)
