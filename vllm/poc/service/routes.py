"""The routes under `/api/v1/pow`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from vllm.entrypoints.serve.utils.api_utils import with_cancellation
from vllm.fork.bodies import JsonBody
from vllm.fork.conventions import conventions
from vllm.poc.service import build, launch
from vllm.poc.service.errors import PocError, refusing
from vllm.poc.service.jobs import Job
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.node import Node
from vllm.poc.service.round_refusal import RoundRefusal
from vllm.poc.service.schemas import Body, GenerateRequest, RoundRequest
from vllm.version import __version__

BodyT = TypeVar("BodyT", bound=Body)

_ROUND, _JOB = RoundRequest.reader(), GenerateRequest.reader()


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    engine = app.state.engine_client
    names = [path.name for path in app.state.openai_serving_models.base_model_paths]
    metrics = Metrics()
    metrics.build.labels(**build.labels(engine.vllm_config, names[0])).set(1)
    node = app.state.poc = Node(engine, names, metrics, app.state.args.model)
    try:
        await node.start()
        yield
    finally:
        await node.close()


router = APIRouter(prefix="/api/v1/pow", tags=["Proof of Compute"])


def _node(request: Request) -> Node:
    return request.app.state.poc


def _json(content: bytes) -> Response:
    return Response(content, media_type="application/json")


async def _read(request: Request, body: JsonBody[BodyT]) -> BodyT:
    with refusing():
        return await body.read(request, lax=conventions().lax_bodies)


@router.post("/init/generate", openapi_extra=_ROUND.openapi)
async def init_generate(request: Request) -> dict[str, Any]:
    """Start a round, which mines until /stop."""
    num_stops, body = _node(request).num_stops, None
    try:
        body = await _read(request, _ROUND)
        await _node(request).start_round(body, num_stops)
    except PocError as error:
        _node(request).note_refusal(body, error)
        raise
    return {"status": "OK", "pow_status": {"status": "GENERATING"}}


@with_cancellation
async def _wait_for(job: Job, request: Request, num_stops: int) -> Response:
    # A validation waits out a pause, since the network would not send it again.
    if job.received is None:
        await _node(request).require_awake()
    _node(request).require_no_stop(num_stops)
    return _json(await _node(request).queue.run_now(job))


@router.post("/generate", openapi_extra=_JOB.openapi)
async def generate(request: Request) -> Response:
    """Compute the given nonces, or validate a prover's artifacts for them."""
    num_stops = _node(request).num_stops
    body = await _read(request, _JOB)
    job = await asyncio.to_thread(Job.of, body, _node(request).accept(body))
    if body.wait:
        del body  # The body can be large, so it is freed before the long wait.
        return await _wait_for(job, request, num_stops)
    _node(request).require_no_stop(num_stops)
    _node(request).queue.enqueue(job)
    return JSONResponse(
        {
            "status": "queued",
            "request_id": job.request_id,
            "queued_count": len(job.nonces),
        }
    )


@router.get("/generate/{request_id}")
async def poll(request_id: str, request: Request) -> Response:
    """A queued job's state, and its result once it has one."""
    return _json(_node(request).queue.poll(request_id))


@router.get("/status")
async def status(request: Request) -> dict[str, Any]:
    return _node(request).status()


@router.post("/stop")
async def stop(request: Request) -> dict[str, Any]:
    """End the round and every job, also those whose request is still being read."""
    _node(request).stop()
    return {"status": "OK", "pow_status": {"status": "STOPPED"}}


@router.get("/versions")
async def versions() -> dict[str, Any]:
    upstream, _, ours = __version__.partition("+")
    return {
        "vllm_version": __version__,
        "gonka_poc_version": ours or upstream,
        "poc_validation_inference": True,
    }


async def _error_reply(_: Request, error: Exception) -> Response:
    assert isinstance(error, PocError)
    reason = {"reason": error.reason} if error.reason else {}
    return JSONResponse({"detail": error.detail} | reason, error.status)


def add_routes(app: FastAPI) -> None:
    """Serve the `Node` that is at `app.state.poc` once the app has started."""
    app.include_router(router)
    app.add_exception_handler(PocError, _error_reply)
    app.add_middleware(RoundRefusal, is_closed=lambda: app.state.poc.owns_engine)


def attach(app: FastAPI) -> None:
    app.include_router(APIRouter(lifespan=_lifespan))
    app.include_router(launch.router)
    add_routes(app)
