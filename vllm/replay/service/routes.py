"""Watch the status of every replay, whichever layer of the server answers it.

Its claim is taken out of the body here, since FastAPI would parse all of that at once.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

import msgspec
from fastapi import APIRouter, FastAPI
from prometheus_client import REGISTRY, Counter, Gauge
from starlette._utils import get_route_path
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.entrypoints.serve.exception_handling.error_response import (
    create_error_response,
)
from vllm.fork import pace
from vllm.fork.conventions import conventions
from vllm.fork.paths import CHAT_ROUTES
from vllm.fork.unknown_keys import CLAIM_FIELDS
from vllm.replay.service import claim, selfcheck

MAX_BODY_BYTES = 128 << 20
"""Of a replay. A claim of 400,000 tokens with 20 top tokens each takes 90 MiB."""
# nginx's code for a caller that left before the answer.
_CALLER_LEFT = 499
_USUAL_STATUSES = (200, 400, _CALLER_LEFT, 500, 503)
# The network's caller reads these as an answer without logprobs, and convicts.
_MISREAD = frozenset(range(400, 500)) - {400, 422}
_ERROR_EVENT = b'data: {"error"'


def _is_loose_replay(body: bytearray) -> bool:
    """For what Python takes though it is not JSON, such as NaN or half a character."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return False
    return isinstance(fields, dict) and any(
        fields.get(name) is not None for name in CLAIM_FIELDS
    )


def _without_claim(body: bytearray, scope: Scope) -> bytes | bytearray | None:
    """A replay's body, whose claim is now in `scope`. None for any other request."""
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return body if _is_loose_replay(body) else None
    null = msgspec.Raw(b"null")
    tokens, text = (fields.get(name, null) for name in CLAIM_FIELDS)
    if tokens == null:
        return None if text == null else body
    scope[claim.UNREAD] = tokens
    return msgspec.json.encode(fields | {"enforced_tokens": {}})


async def _refuse_size(scope: Scope, receive: Receive, send: Send) -> None:
    # Not a 400, which would pass an executor that had padded its answer.
    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    message = f"A replay's body may have {MAX_BODY_BYTES} bytes at most"
    error = create_error_response(message, status.phrase, status)
    await JSONResponse(error.model_dump(), status)(scope, receive, send)


class _Reply:
    """One replay's way out."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._misread: int | None = None
        self._reason = b""
        self._is_settled = False
        self.status: int = HTTPStatus.INTERNAL_SERVER_ERROR  # If the app raises.

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._settle(_CALLER_LEFT)
        return message

    def _settle(self, status: int) -> None:
        if not self._is_settled:
            self.status, self._is_settled = status, True

    async def send(self, message: Message) -> None:
        body = message.get("body", b"")
        if message["type"] == "http.response.start":
            status = message["status"]
            if status in _MISREAD and conventions().blames_own_limits:
                self._misread, status = status, HTTPStatus.SERVICE_UNAVAILABLE
            if status != HTTPStatus.OK:
                self._settle(status)
        elif body.startswith(_ERROR_EVENT):
            self._settle(json.loads(body.removeprefix(b"data: "))["error"]["code"])
        elif body.startswith(b"data: [DONE]") or not message.get("more_body"):
            self._settle(HTTPStatus.OK)

        if self._misread is None:
            return await self._send(message)
        self._reason += body
        if message["type"] == "http.response.body" and not message.get("more_body"):
            await self._send_unavailable()

    async def _send_unavailable(self) -> None:
        error = create_error_response(
            f"This node cannot run the replay ({self._misread}): "
            + self._reason.decode(errors="replace"),
            "ServiceUnavailableError",
            HTTPStatus.SERVICE_UNAVAILABLE,
        )
        response = JSONResponse(error.model_dump(), error.error.code)
        await response(self._scope, self._receive, self._send)


class ReplayStatuses:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or get_route_path(scope) not in CHAT_ROUTES:
            return await self._app(scope, receive, send)
        # Read here, as a gate further in may refuse a replay without reading it.
        body = bytearray()
        last: Message = {"more_body": True}
        while last.get("more_body"):
            last = await receive()
            body += last.get("body", b"")

        app = self._app
        replay: bytes | bytearray | None = None
        if b'"enforced_' in body:  # Spares ordinary chat a second parsing.
            await pace.turn()
            if len(body) > MAX_BODY_BYTES:
                app, replay = _refuse_size, b""
            else:
                replay = _without_claim(body, scope)
        unread = [{**last, "body": bytes(body if replay is None else replay)}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        if replay is None:
            return await app(scope, receive_again, send)
        replays = scope["app"].state.replays
        reply = _Reply(scope, receive_again, send)
        try:
            await app(scope, reply.receive, reply.send)
        finally:
            replays.labels(int(reply.status)).inc()


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.replays = replays = Counter(
        "vllm:replays",
        "Replays, by HTTP status, or by the code of a stream's error event.",
        ["status"],
    )
    for status in _USUAL_STATUSES:  # So that alerts see zeros, not gaps.
        replays.labels(status)
    mode = Gauge("vllm:replay_mode", "1 for the way that replays run.", ["mode"])
    await selfcheck.choose_mode(engine := app.state.engine_client)
    mode.labels(engine.vllm_config.features.replay_mode).set(1)
    yield
    REGISTRY.unregister(replays)
    REGISTRY.unregister(mode)


def attach(app: FastAPI) -> None:
    app.include_router(APIRouter(lifespan=_lifespan))
    app.add_middleware(ReplayStatuses)
