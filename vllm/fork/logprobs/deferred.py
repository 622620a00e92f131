"""Parts of a reply that are written on its way out, in turns.

A handler puts a stand-in where such a part belongs. The stand-in holds a random number,
which no client can guess, and by which the middleware finds it in the finished JSON.
"""

import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.fork import pace

T = TypeVar("T")
Writer = AsyncIterator[bytes]
"""Yields one JSON value in pieces."""

BLOCK = 8
"""The positions that are written at a time."""
_PATHS = (
    "/inference/v1/generate",
    "/invocations",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
)
_MESSAGE_BYTES = 1 << 20
_INDEX_DIGITS = 12


class _Parts:
    """Those of one reply that are not written yet."""

    def __init__(self) -> None:
        self._prefix = str(10**24 + secrets.randbelow(10**24))
        self._indexes = count()
        self.waiting: dict[bytes, tuple[bytes, Writer]] = {}

    def add(self, make: Callable[[int], T], writer: Writer) -> T:
        key = f"{self._prefix}{next(self._indexes):0{_INDEX_DIGITS}}"
        stand_in = make(int(key))
        self.waiting[key.encode()] = to_json(stand_in), writer
        return stand_in

    async def filled(self, text: bytes) -> AsyncIterator[bytes]:
        done, prefix = 0, self._prefix.encode()
        while (found := text.find(prefix, done)) >= 0:
            key = text[found : found + len(prefix) + _INDEX_DIGITS]
            stand_in, writer = self.waiting.pop(key)
            start = found - stand_in.index(key)
            assert text.startswith(stand_in, start)
            yield text[done:start]
            async for piece in writer:
                yield piece
            done = start + len(stand_in)
        yield text[done:]


_parts: ContextVar[_Parts | None] = ContextVar("deferred_parts", default=None)


@contextmanager
def deferring() -> Iterator[_Parts]:
    token = _parts.set(parts := _Parts())
    try:
        yield parts
    finally:
        _parts.reset(token)


def is_on() -> bool:
    """False where a handler's reply is not sent as it is, as in `vllm run-batch`."""
    return _parts.get() is not None


def later(make: Callable[[int], T], writer: Writer) -> T:
    """`make(key)`, whose JSON must hold the key, and will give way to the writer's."""
    parts = _parts.get()
    assert parts is not None
    return parts.add(make, writer)


async def array(length: int, items: Callable[[slice], Sequence[Any]]) -> Writer:
    yield b"["
    async for block in pace.blocks(length, BLOCK):
        yield b"," * bool(block.start) + to_json(items(block))[1:-1]
    yield b"]"


class _Reply:
    def __init__(self, parts: _Parts, request: Request, send: Send) -> None:
        self._parts, self._request, self._send = parts, request, send
        # A reply that states its length cannot start until all of it is written.
        self._start: Message | None = None
        self._bodies = [bytearray()]

    async def send(self, message: Message) -> None:
        if self._start is None and not self._parts.waiting:
            return await self._send(message)
        if message["type"] == "http.response.start":
            if "content-length" not in MutableHeaders(scope=message):
                return await self._send(message)
            self._start = message
            return None
        async for piece in self._parts.filled(message.get("body", b"")):
            if len(self._bodies[-1]) >= _MESSAGE_BYTES:
                if await self._request.is_disconnected():
                    return None
                self._bodies.append(bytearray())
            self._bodies[-1] += piece
        goes_on = message.get("more_body", False)
        if self._start is not None:
            if goes_on:
                return None
            length = sum(map(len, self._bodies))
            MutableHeaders(scope=self._start)["content-length"] = str(length)
            await self._send(self._start)
        bodies, self._bodies = self._bodies[::-1], [bytearray()]
        while bodies:
            body = bytes(bodies.pop())
            await self._send(
                {**message, "body": body, "more_body": goes_on or bool(bodies)}
            )
            if bodies:
                await pace.turn()


class DeferredParts:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or get_route_path(scope) not in _PATHS:
            return await self._app(scope, receive, send)
        with deferring() as parts:
            reply = _Reply(parts, Request(scope, receive), send)
            await self._app(scope, receive, reply.send)
