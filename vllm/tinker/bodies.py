"""Read a request's body, up to a limit."""

from http import HTTPStatus
from typing import TypeVar

import orjson
from fastapi import Request
from starlette.requests import ClientDisconnect

from vllm.tinker.errors import SampleError
from vllm.tinker.schemas import Body

MAX_BODY_BYTES = 32 << 20

BodyT = TypeVar("BodyT", bound=Body)


async def read(request: Request, schema: type[BodyT]) -> BodyT:
    # As on upstream's routes: a web page can post other types without asking first.
    media_type = request.headers.get("Content-Type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise SampleError(
            HTTPStatus.BAD_REQUEST, "Content-Type: must be application/json"
        )
    raw = bytearray()
    try:
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > MAX_BODY_BYTES:
                raise SampleError(
                    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                    f"body: larger than {MAX_BODY_BYTES} bytes",
                )
        data = orjson.loads(raw)
    except ClientDisconnect:
        raise SampleError(HTTPStatus.BAD_REQUEST, "body: cut short") from None
    except ValueError as error:
        raise SampleError(HTTPStatus.BAD_REQUEST, f"body: not JSON: {error}") from None
    return schema.parse(data)
