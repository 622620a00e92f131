"""Refuse inference requests with the network's 503 while a round owns the engine.

The engine would refuse them too, but only after tokenising, and with another error
body.
"""

from collections.abc import Callable
from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.fork.access import ROUND_ACTIVE, State
from vllm.fork.conventions import conventions
from vllm.fork.paths import busy_status, is_inference


def round_notice() -> str:
    return conventions().round_notice or State.ROUND.value


def _refusal(scope: Scope) -> JSONResponse:
    return JSONResponse(
        {"error": ROUND_ACTIVE, "detail": round_notice()},
        busy_status(scope),
        headers={"Retry-After": "1"},
    )


class RoundRefusal:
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
            # If a round began after this request was let in, the engine answers with
            # its own 503. That reply is replaced by the network's.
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
