"""Tell the caller of every inference route that the engine cut its request short.

Some of upstream's routes would pass half an answer off as a whole one, or crash on it.
So an aborted request gets a 503, unless its route is known to report the abort itself.
"""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from starlette._utils import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm.exceptions import RetryableRequestError
from vllm.fork.paths import is_upstream_inference

if TYPE_CHECKING:
    from vllm.outputs import RequestOutput

# These answer with the finish reason "abort", or the status "incomplete".
_REPORT_ABORTS = (
    "/inference/v1/generate",
    "/invocations",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
)

_must_raise: ContextVar[bool] = ContextVar("must_raise", default=False)


class AbortMiddleware:
    """Lets `check`, which runs in the request's own task, know the request's route."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _must_raise.set(
            is_upstream_inference(scope) and get_route_path(scope) not in _REPORT_ABORTS
        )
        await self._app(scope, receive, send)


def was_aborted(output: "RequestOutput") -> bool:
    return any(choice.finish_reason == "abort" for choice in output.outputs)


def check(output: "RequestOutput") -> None:
    if _must_raise.get() and was_aborted(output):
        raise RetryableRequestError("The server aborted the request before its end")
