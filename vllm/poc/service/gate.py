"""Keep inference out while a round owns the engine."""

from collections.abc import Callable
from http import HTTPStatus

from starlette._utils import get_route_path
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ROUND_ACTIVE = "poc_generation_active"

_TINKER_SDK_PATH = "/api/v1/asample"
_INFERENCE_PREFIXES = ("/v1/", "/v2/", "/inference/", "/cohere/")
_INFERENCE_PATHS = (
    "/invocations",
    "/generative_scoring",
    "/classify",
    "/pooling",
    "/rerank",
    "/sample",
    "/score",
    _TINKER_SDK_PATH,
)
# Under those prefixes, but they do not run the model.
_OTHER_SUFFIXES = ("render", "/count_tokens", "/cancel", "_lora_adapter", "/apply")


def is_inference(scope: Scope) -> bool:
    if scope["type"] != "websocket" and scope.get("method") != "POST":
        return False
    path = get_route_path(scope)
    return path in _INFERENCE_PATHS or (
        path.startswith(_INFERENCE_PREFIXES) and not path.endswith(_OTHER_SUFFIXES)
    )


def _refusal(scope: Scope) -> JSONResponse:
    # After a 429 the Tinker SDK asks again each second; after a 503 it backs off to 30.
    is_sdk = get_route_path(scope) == _TINKER_SDK_PATH
    return JSONResponse(
        {"error": ROUND_ACTIVE, "detail": "a Proof of Compute round is running"},
        HTTPStatus.TOO_MANY_REQUESTS if is_sdk else HTTPStatus.SERVICE_UNAVAILABLE,
        headers={"Retry-After": "1"},
    )


class InferenceGate:
    def __init__(self, app: ASGIApp, is_closed: Callable[[], bool]) -> None:
        self._app = app
        self._is_closed = is_closed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_inference(scope):
            return await self._app(scope, receive, send)
        if self._is_closed():
            return await _refusal(scope)(scope, receive, send)
        refused = False

        async def send_or_refuse(message: Message) -> None:
            # A round that began meanwhile has the engine answer a 503 of its own.
            nonlocal refused
            if (
                message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE
                and self._is_closed()
            ):
                refused = True
                await _refusal(scope)(scope, receive, send)
            elif not refused:
                await send(message)

        await self._app(scope, receive, send_or_refuse)
