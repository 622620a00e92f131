"""Give inference the network's 503 while a round owns the engine.

The engine would refuse it too, but only once it is tokenised, and in another shape.
"""

from collections.abc import Callable
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.fork.access import ROUND_ACTIVE, State
from vllm.fork.paths import busy_status, is_inference
from vllm.fork.registry import under_profile


def round_notice() -> str:
    """The network's own tests look for its words."""
    return "PoC generation is active" if under_profile() else State.ROUND.value


def _refusal(scope: Scope) -> JSONResponse:
    return JSONResponse(
        {"error": ROUND_ACTIVE, "detail": round_notice()},
        busy_status(scope),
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
