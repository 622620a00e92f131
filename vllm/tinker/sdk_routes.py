"""The routes under `/api/v1` that the `tinker` SDK samples through.

Statuses are chosen by what the SDK does with them. It retries a 5xx without end, takes
a 429 as a call to wait, and submits a sample again when its future answers 410.
"""

import asyncio
import hashlib
import os
from http import HTTPStatus
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field, StrictInt

from vllm.tinker import bodies, wire
from vllm.tinker.errors import AbortedError, BrokenWeightsError, SampleError
from vllm.tinker.sampler import Sampler
from vllm.tinker.schemas import MAX_NAME_LENGTH, Body, Json, Name, SampleRequest
from vllm.tinker.sessions import Sessions

LONG_POLL_S = 30.0  # The SDK gives up on a poll after 45 s.

# How the SDK's paths for training and for stored weights begin.
_UNSUPPORTED = (
    "checkpoints",
    "copy_weights",
    "create_custom_loss",
    "create_model",
    "external_weights",
    "forward",
    "get_info",
    "load_weights",
    "optim_step",
    "save_weights",
    "training_runs",
    "weights_info",
)

SeqId = Annotated[StrictInt, Field(ge=0, lt=2**63)]


class SessionRequest(Body):
    type: Literal["session_heartbeat"] = "session_heartbeat"
    session_id: Name


class SamplingSessionRequest(Body):
    type: Literal["create_sampling_session"] = "create_sampling_session"
    session_id: Name
    sampling_session_seq_id: SeqId
    base_model: Name


class AsampleRequest(SampleRequest):
    sampling_session_id: Annotated[str, Field(max_length=2 * MAX_NAME_LENGTH)]
    seq_id: SeqId


class FutureRequest(Body):
    request_id: Name
    allow_metadata_only: Any = None  # A permission that we never use.


router = APIRouter(prefix="/api/v1", tags=["Tinker"])


def _sampler(request: Request) -> Sampler:
    return request.app.state.tinker_sampler


def _sessions(request: Request) -> Sessions:
    return request.app.state.tinker_sessions


def _is_refusal(error: SampleError) -> bool:
    """The engine is paused, full, or taken by a PoC round: later will do."""
    return error.status == HTTPStatus.SERVICE_UNAVAILABLE and not isinstance(
        error, AbortedError | BrokenWeightsError
    )


@router.post("/client/config")
async def client_config() -> Json:
    """The SDK's defaults, where these routes depend on them."""
    return {
        "pjwt_auth_enabled": False,
        "sample_no_retries": False,
        "sample_use_retrieve_futures": False,
        "sample_join_sampling_session": False,
    }


@router.post("/client/dynamic_config")
async def client_dynamic_config() -> Json:
    return {"sample_cancel_enabled": True}


@router.get("/healthz")
async def healthz(request: Request) -> Json:
    await request.app.state.engine_client.check_health()
    return {"status": "ok"}


@router.get("/get_server_capabilities")
async def get_server_capabilities(request: Request) -> Json:
    models = await request.app.state.openai_serving_models.show_available_models()
    return {
        "supported_models": [
            {
                "model_name": card.id,
                "max_context_length": card.max_model_len,
                "trainable": False,
                "sampleable": True,
            }
            for card in models.data
        ]
    }


@router.post("/telemetry")
async def telemetry() -> Json:
    """Discarded unread."""
    return {"status": "accepted"}


@router.post("/create_session")
async def create_session(request: Request) -> Json:
    return {"type": "create_session", "session_id": _sessions(request).create()}


@router.post("/session_heartbeat", openapi_extra=SessionRequest.reader().openapi)
async def session_heartbeat(request: Request) -> Json:
    _sessions(request).use((await bodies.read(request, SessionRequest)).session_id)
    return {"type": "session_heartbeat"}


@router.post("/sessions/{session_id}/finish")
async def finish_session(session_id: str, request: Request) -> Json:
    """End the session, and cancel its samples."""
    _sessions(request).end({session_id})
    return {}


@router.post(
    "/create_sampling_session", openapi_extra=SamplingSessionRequest.reader().openapi
)
async def create_sampling_session(request: Request) -> Json:
    body = await bodies.read(request, SamplingSessionRequest)
    await _sampler(request).check_model(body.base_model)
    name = _sessions(request).create_sampling(
        body.session_id, body.sampling_session_seq_id, body.base_model
    )
    return {"type": "create_sampling_session", "sampling_session_id": name}


@router.get("/samplers/{sampler_id:path}")
async def get_sampler(sampler_id: str, request: Request) -> Json:
    """The model beneath a sampler's adapter or member. The SDK loads its tokenizer."""
    _sessions(request).use_sampling(sampler_id)
    base = request.app.state.openai_serving_models.base_model_paths[0]
    # The client can fetch a checkpoint from the hub, but not from this server's disk.
    is_local = await asyncio.to_thread(os.path.exists, base.model_path)
    name = base.name if is_local else base.model_path
    return {"sampler_id": sampler_id, "base_model": name, "model_path": None}


@router.post("/asample", openapi_extra=AsampleRequest.reader().openapi)
async def asample(request: Request) -> Json:
    """Start a sample, or find the one that an earlier try started."""
    body = await bodies.read(request, AsampleRequest)
    sampler, sessions = _sampler(request), _sessions(request)
    session_id, model = sessions.use_sampling(body.sampling_session_id)
    if body.model not in (None, model):
        raise SampleError(HTTPStatus.BAD_REQUEST, "model: not the sampling session's")
    body.model = model
    key = f"{body.seq_id}:{body.sampling_session_id}"
    request_id = hashlib.sha256(key.encode()).hexdigest()[:32]
    digest = hashlib.sha256(body.model_dump_json().encode()).digest()

    async def work() -> bytes:
        return await asyncio.to_thread(
            wire.to_json, await sampler.sample(body, request)
        )

    if not sessions.futures.is_retry(request_id, digest):
        try:
            sampler.admit(body)
        except BrokenWeightsError:
            pass  # The future will report it. The SDK would retry a 5xx from here.
        except SampleError as error:
            if _is_refusal(error):
                raise SampleError(HTTPStatus.TOO_MANY_REQUESTS, error.message) from None
            raise
        sessions.futures.start(
            request_id,
            work,
            session_id=session_id,
            digest=digest,
            num_samples=body.num_samples,
            prompt_len=body.prompt.num_tokens,
        )
    sequence_ids = [f"{request_id}:{index}" for index in range(body.num_samples)]
    return {"request_id": request_id, "sample_sequence_ids": sequence_ids}


@router.post("/retrieve_future", openapi_extra=FutureRequest.reader().openapi)
async def retrieve_future(request: Request) -> Response:
    """Wait a while for a sample's result."""
    request_id = (await bodies.read(request, FutureRequest)).request_id
    futures = _sessions(request).futures
    outcome = await futures.collect(request_id, LONG_POLL_S)
    if outcome is None:
        return JSONResponse(
            {"type": "try_again", "request_id": request_id, "queue_state": "active"},
            HTTPStatus.REQUEST_TIMEOUT,
        )
    if isinstance(outcome, SampleError):
        if _is_refusal(outcome):
            futures.drop(request_id)
            raise SampleError(HTTPStatus.GONE, f"submit it again: {outcome.message}")
        ours = outcome.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        category = "server" if ours else "user"
        return JSONResponse({"error": outcome.message, "category": category})
    if wire.MEDIA_TYPE in request.headers.get("Accept", ""):
        message = await asyncio.to_thread(wire.from_json, outcome)
        return Response(message, media_type=wire.MEDIA_TYPE)
    return Response(outcome, media_type="application/json")


@router.post("/cancel_future", openapi_extra=FutureRequest.reader().openapi)
async def cancel_future(request: Request) -> Json:
    body = await bodies.read(request, FutureRequest)
    _sessions(request).futures.drop(body.request_id)
    return {}


async def unsupported() -> None:
    raise SampleError(
        HTTPStatus.BAD_REQUEST,
        "training and checkpoints are not supported: this server only samples",
    )


for _start in _UNSUPPORTED:
    router.add_api_route(
        f"/{_start}{{rest:path}}",
        unsupported,
        methods=["GET", "POST", "PUT", "DELETE"],
        include_in_schema=False,
    )
