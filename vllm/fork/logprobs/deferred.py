"""Parts of a reply that are written on its way out, in turns.

A handler puts a stand-in where such a part belongs. The stand-in holds a random number,
which no client can guess, and by which the middleware finds it in the finished JSON.
"""

import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.fork import pace

T = TypeVar("T")
Writer = AsyncIterable[bytes]
"""Yields one JSON value in pieces."""

BLOCK = 8
"""The positions that are written at a time."""
_PATHS = (
    "/cohere/v2/chat",
    "/inference/v1/generate",
    "/invocations",
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
)
_STORED = "/v1/responses/"
_MESSAGE_BYTES = 1 << 20
_INDEX_DIGITS = 12


class _Shelf:
    """The keys of one server, and the parts of the replies that it stores."""

    def __init__(self) -> None:
        self.prefix = str(10**24 + secrets.randbelow(10**24))
        self.indexes = count()
        self.kept: dict[bytes, tuple[bytes, Writer]] = {}


class _Parts:
    """Those of one reply that are not written yet."""

    def __init__(self, shelf: _Shelf) -> None:
        self._shelf = shelf
        self._waiting: dict[bytes, tuple[bytes, Writer]] = {}
        self.uses_shelf = False

    @property
    def may_be_needed(self) -> bool:
        return bool(self._waiting or (self.uses_shelf and self._shelf.kept))

    def add(self, make: Callable[[int], T], writer: Writer) -> T:
        key = f"{self._shelf.prefix}{next(self._shelf.indexes):0{_INDEX_DIGITS}}"
        stand_in = make(int(key))
        place = self._shelf.kept if self.uses_shelf else self._waiting
        place[key.encode()] = to_json(stand_in), writer
        return stand_in

    async def filled(self, text: bytes) -> AsyncIterator[bytes]:
        done, prefix = 0, self._shelf.prefix.encode()
        while (found := text.find(prefix, done)) >= 0:
            key = text[found : found + len(prefix) + _INDEX_DIGITS]
            is_waiting = key in self._waiting
            stand_in, writer = (
                self._waiting.pop(key) if is_waiting else self._shelf.kept[key]
            )
            start = found - stand_in.index(key)
            assert text.startswith(stand_in, start)
            yield text[done:start]
            async for piece in writer:
                yield piece
            done = start + len(stand_in)
        yield text[done:]


_parts: ContextVar[_Parts | None] = ContextVar("deferred_parts", default=None)


@contextmanager
def deferring(shelf: _Shelf | None = None) -> Iterator[_Parts]:
    token = _parts.set(parts := _Parts(shelf or _Shelf()))
    try:
        yield parts
    finally:
        _parts.reset(token)


def is_on() -> bool:
    """False where a handler's reply is not sent as it is, as in `vllm run-batch`."""
    return _parts.get() is not None


def keep() -> None:
    """This reply is stored, so its parts must be arrays, which can be written again."""
    if (parts := _parts.get()) is not None:
        parts.uses_shelf = True


def later(make: Callable[[int], T], writer: Writer) -> T:
    """`make(key)`, whose JSON must hold the key, and will give way to the writer's."""
    parts = _parts.get()
    assert parts is not None
    return parts.add(make, writer)


@dataclass(frozen=True)
class Array:
    length: int
    items: Callable[[slice], Sequence[Any]]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield b"["
        async for block in pace.blocks(self.length, BLOCK):
            yield b"," * bool(block.start) + to_json(self.items(block))[1:-1]
        yield b"]"


class _Reply:
    def __init__(self, parts: _Parts, request: Request, send: Send) -> None:
        self._parts, self._request, self._send = parts, request, send
        # A reply that states its length cannot start until all of it is written.
        self._start: Message | None = None
        self._bodies = [bytearray()]

    async def send(self, message: Message) -> None:
        if self._start is None and not self._parts.may_be_needed:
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
        self._shelf = _Shelf()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = get_route_path(scope) if scope["type"] == "http" else ""
        if path not in _PATHS and not path.startswith(_STORED):
            return await self._app(scope, receive, send)
        with deferring(self._shelf) as parts:
            parts.uses_shelf = path.startswith(_STORED)
            reply = _Reply(parts, Request(scope, receive), send)
            await self._app(scope, receive, reply.send)
