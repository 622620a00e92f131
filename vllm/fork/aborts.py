"""Tell the caller of every inference route that the engine cut its request short.

Half an answer must not pass for a whole one. The network would publish it, and convict
its host. So an aborted request ends as a 503, whole or as a stream's last event. Only
one that the operator aborted, on a route that can say so, may still end as a 200.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING

from starlette._utils import get_route_path
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.exceptions import RetryableRequestError
from vllm.fork.conventions import conventions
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
_PREEMPTED = "A Proof of Compute round aborted the request before its end"
_ERROR = {"message": _PREEMPTED, "type": "poc_preempted", "param": None, "code": 503}


@dataclass
class _Call:
    """One HTTP request, shared with every task that it starts."""

    may_report: bool
    met_round: Callable[[], bool]
    is_preempted: bool = False
    is_aborted: bool = False
    """Whether its latest output was."""


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


class AbortMiddleware:
    """Put it outside the refusal of requests during a round, which rewrites a 503."""

    def __init__(self, app: ASGIApp, count_rounds: Callable[[], int]) -> None:
        self._app = app
        self._count_rounds = count_rounds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_upstream_inference(scope):
            _call.set(None)
            return await self._app(scope, receive, send)
        # A count, since the round may be over before a slow reader gets to its abort.
        before = self._count_rounds()
        call = _Call(
            conventions().reports_aborts and get_route_path(scope) in _REPORT_ABORTS,
            met_round=lambda: self._count_rounds() != before,
        )
        _call.set(call)
        is_replaced = False

        async def send_or_replace(message: Message) -> None:
            nonlocal is_replaced
            if call.is_preempted:
                status = HTTPStatus.SERVICE_UNAVAILABLE
                reply = JSONResponse({"error": _ERROR}, status, {"Retry-After": "1"})
                if message.get("status") == status:
                    is_replaced = True
                    await reply(scope, receive, send)
                elif message.get("body", b"").startswith(b'data: {"error"'):
                    message = {**message, "body": b"data: %b\n\n" % bytes(reply.body)}
            if not is_replaced:
                await send(message)

        await self._app(scope, receive, send_or_replace)


def was_aborted() -> bool:
    """Whether the engine's latest output for this HTTP request was an abort."""
    return (call := _call.get()) is not None and call.is_aborted


def check(output: "RequestOutput") -> None:
    """Call it for every output, as one of several choices can end before the others."""
    if (call := _call.get()) is None:
        return
    call.is_aborted = any(choice.finish_reason == "abort" for choice in output.outputs)
    if not call.is_aborted:
        return
    if call.met_round():
        call.is_preempted = True
        raise RetryableRequestError(_PREEMPTED)
    if not call.may_report:
        raise RetryableRequestError("The server aborted the request before its end")
