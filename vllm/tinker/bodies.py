"""Read a request's body, up to a limit."""

from typing import TypeVar

from fastapi import Request

from vllm.tinker.errors import refusing
from vllm.tinker.schemas import Body

BodyT = TypeVar("BodyT", bound=Body)


async def read(request: Request, schema: type[BodyT]) -> BodyT:
    with refusing():
        return await schema.reader().read(request)
