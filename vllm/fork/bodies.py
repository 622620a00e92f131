"""Read a JSON body within limits, or refuse it.

FastAPI would read any size, and parse it on the event loop that answers /health. A
thread is not enough by itself, since the parser holds the GIL until it is done. So a
body's parsed size is estimated first, which bounds its memory, and the body is then
parsed in pieces.
"""

import asyncio
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import Any, Generic, TypeVar

import msgspec
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from vllm.exceptions import GracefulHTTPError

T = TypeVar("T")

MAX_BYTES = 32 << 20
MAX_CONTAINERS = 400_000
"""The most arrays and objects in a body. Each also costs garbage collection time."""
MAX_GROWTH = 8
"""A parsed body may take this many times its size, clamped to the next two limits."""
ALWAYS_PARSED_BYTES = 16 << 20
MAX_PARSED_BYTES = 128 << 20
MAX_PIECE_BYTES = 8 << 20
"""The most bytes parsed in one call. Only objects and arrays of them can be split."""

_INLINE_BYTES = 16 << 10
_SLICE_BYTES = 1 << 20
_MAX_CUTS = 4
# Translates JSON so that "," precedes every value, "0" stands for any digit, and "."
# marks a fraction or an exponent. Numbers can then be counted by their first bytes.
_SHAPES = bytes.maketrans(b"123456789[:eE", b"000000000,,..")
# With more threads, the event loop would wait for the GIL behind each in turn.
_parser = ThreadPoolExecutor(1, "json-body")


class BodyError(GracefulHTTPError):
    """A refused body. Unless the route catches it, the reply is in upstream's form."""

    def __init__(
        self,
        message: str,
        http_status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        param: str | None = None,
    ) -> None:
        super().__init__(message, http_status)
        self.param = param


def _too_large(cause: str) -> BodyError:
    return BodyError(f"body: {cause}", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def _slice_size(text: bytes | bytearray, repeated_keys: Collection[str]) -> int:
    shapes = text.translate(_SHAPES, b" \t\r\n")
    starts = (b",000", b",-", b",0.", b",00.", b",N", b",I")
    num_numbers = sum(shapes.count(start) for start in starts)
    num_shared = sum(text.count(f'"{key}"'.encode()) for key in ("", *repeated_keys))
    return (
        8 * text.count(b",")
        + 32 * num_numbers
        + 64 * text.count(b"[")
        + 96 * (text.count(b'"') // 2 - num_shared)
        + 184 * text.count(b"{")
    )


def parsed_size(raw: bytes | bytearray, repeated_keys: Collection[str] = ()) -> int:
    """About the bytes that CPython needs for this JSON, beyond the text of its strings.

    Integers below 100, the empty string and `repeated_keys` are not counted, because
    CPython shares one object for each.
    """
    return sum(
        _slice_size(raw[start : start + _SLICE_BYTES], repeated_keys)
        for start in range(0, len(raw), _SLICE_BYTES)
    )


class _Skipped(msgspec.Struct):
    """Any object, left unread."""


def _load(raw: bytes | bytearray | msgspec.Raw, cuts_left: int = _MAX_CUTS) -> Any:
    if len(raw) <= MAX_PIECE_BYTES:
        return from_json(bytes(raw))
    if cuts_left:
        with suppress(msgspec.ValidationError):
            outline = msgspec.json.decode(
                raw, type=dict[str, msgspec.Raw] | list[_Skipped | list[_Skipped]]
            )
            if isinstance(outline, dict):
                return {
                    key: _load(value, cuts_left - 1) for key, value in outline.items()
                }
            items = msgspec.json.decode(raw, type=list[msgspec.Raw])
            return [_load(item, cuts_left - 1) for item in items]
    raise _too_large(f"one value is larger than {MAX_PIECE_BYTES} bytes")


def known_fields(model: type[BaseModel], data: dict[str, Any]) -> dict[str, Any]:
    """`data` with all unknown keys but one dropped: pydantic makes an error of each."""
    fields = model.model_fields
    kept = {name: data[name] for name in fields if name in data}
    for key in data:
        if key not in fields:
            return kept | {key: data[key]}
    return kept


def _inlined(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_inlined(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    named = definitions[schema["$ref"]] if "$ref" in schema else {}
    merged = (named | schema).items()
    return {key: _inlined(value, definitions) for key, value in merged if key != "$ref"}


@dataclass(frozen=True)
class JsonBody(Generic[T]):
    """The schema and the limits of one route's body."""

    schema: type[T]
    max_bytes: int = MAX_BYTES
    any_media_type: bool = False
    """If False, Content-Type must be JSON's. A web page can post other types to any
    server without a CORS preflight.
    """
    repeated_keys: Collection[str] = ()
    """The keys of the objects that a body may hold very many of."""

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self.schema)

    @property
    def openapi(self) -> dict[str, Any]:
        """For the route's `openapi_extra`."""
        schema = self._adapter.json_schema(ref_template="{model}")
        definitions = schema.pop("$defs", {})
        content = {"application/json": {"schema": _inlined(schema, definitions)}}
        return {"requestBody": {"required": True, "content": content}}

    async def read(self, request: Request, *, lax: bool = False) -> T:
        media_type = request.headers.get("Content-Type", "").partition(";")[0]
        if not self.any_media_type and media_type.strip().lower() != "application/json":
            raise BodyError("Content-Type: must be application/json")
        raw = bytearray()
        try:
            async for chunk in request.stream():
                raw += chunk
                if len(raw) > self.max_bytes:
                    raise _too_large(f"larger than {self.max_bytes} bytes")
        except ClientDisconnect:
            raise BodyError("body: cut short") from None
        if len(raw) <= _INLINE_BYTES:
            return self.parse(raw, lax)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(_parser, self.parse, raw, lax)

    def parse(self, raw: bytes | bytearray, lax: bool = False) -> T:
        if raw.count(b"[") + raw.count(b"{") > MAX_CONTAINERS:
            raise _too_large(f"more than {MAX_CONTAINERS} arrays and objects")
        room = min(max(MAX_GROWTH * len(raw), ALWAYS_PARSED_BYTES), MAX_PARSED_BYTES)
        if parsed_size(raw, self.repeated_keys) > room:
            raise _too_large(f"too many values: they would take over {room >> 20} MiB")
        try:
            data = _load(raw)
        except (ValueError, RecursionError) as error:
            raise BodyError(f"body: not JSON: {error}") from None
        return self.validate(data, lax)

    def validate(self, data: Any, lax: bool = False) -> T:
        """With `lax`, strict fields convert too, as from "8" to 8."""
        try:
            return self._adapter.validate_python(
                data, strict=False if lax else None, context={"lax": lax}
            )
        except ValidationError as error:
            found = error.errors(include_input=False, include_context=False)[:5]
        places = [".".join(map(str, each["loc"]))[:100] for each in found]
        problems = [
            f"{place or 'body'}: {each['msg'].removeprefix('Value error, ')}"
            for place, each in zip(places, found, strict=True)
        ]
        raise BodyError("; ".join(problems), param=f"body.{places[0]}".rstrip("."))
