"""Put 0.30's behaviour on chat, and on the two routes that show its prompt."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.dependencies.utils import get_parameterless_sub_dependant
from fastapi.routing import APIRoute
from starlette._utils import get_route_path

from vllm.fork.paths import CHAT, CHAT_ROUTES, is_chat
from vllm.gonka.release import body
from vllm.gonka.release.renderer import ReleaseRenderer
from vllm.gonka.release.tools import release_parser

_RENDER = CHAT + "/render"


async def _adapt_body(request: Request) -> None:
    """Edit the cached JSON in place. FastAPI parses that same object afterwards."""
    fields = None
    with suppress(ValueError):  # Not JSON, which FastAPI reports.
        fields = await request.json()
    if isinstance(fields, dict) and (
        is_chat(request.scope, fields) or get_route_path(request.scope) == _RENDER
    ):
        body.adapt(fields)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    state = app.state
    renderer = ReleaseRenderer(state.online_renderer)
    state.serving_tokenization.online_renderer = renderer
    # A server has these two only if its model generates text, or if it only renders.
    if render := getattr(state, "serving_render", None):
        render.online_renderer = renderer
    if chat := getattr(state, "openai_serving_chat", None):
        chat.online_renderer = renderer
        chat.parser_cls = release_parser(chat.parser_cls)
    yield


def attach(app: FastAPI) -> None:
    for route in app.routes:
        if isinstance(route, APIRoute) and route.path in (*CHAT_ROUTES, _RENDER):
            route.dependant.dependencies.append(
                get_parameterless_sub_dependant(
                    depends=Depends(_adapt_body), path=route.path
                )
            )
    app.include_router(APIRouter(lifespan=_lifespan))
