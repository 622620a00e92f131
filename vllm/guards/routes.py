"""The guards that need HTTP: a body's fields, and the header for dropped keywords."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, get_args

import msgspec
from fastapi import Depends, FastAPI, Request
from fastapi.dependencies.utils import get_parameterless_sub_dependant
from fastapi.params import Form
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders, State
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.fork.paths import INVOCATIONS, is_chat, is_upstream_inference
from vllm.guards import compiling, grammar_watch, ignored, invocations, schemas, shapes
from vllm.guards.refusal import Refusal
from vllm.sampling_params import SamplingParams

HEADER = "X-Unenforced-Schema-Keywords"
_TOKENS_PATH = "/inference/v1/generate"
# This route parses its body itself.
_UNDECLARED: dict[str, list[type[BaseModel]]] = {
    INVOCATIONS: [ChatCompletionRequest, CompletionRequest]
}


def _models(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for member in get_args(annotation) for model in _models(member)]


def _blame(models: list[type[BaseModel]]) -> Callable[..., AsyncIterator[None]]:
    async def blame(request: Request) -> AsyncIterator[None]:
        try:
            yield
        except Exception as error:
            if shapes.names_no_field(error) and (
                refusal := shapes.misshapen(models, await request.json())
            ):
                raise refusal from error
            raise

    return blame


async def _check_media(request: Request) -> AsyncIterator[None]:
    """Refuse bad media: upstream decodes `features` and sends them to any model."""
    body = await request.json()
    fields = [
        field
        for field in ("features", "content_parts")
        if isinstance(body, dict) and body.get(field)
    ]
    if (
        fields
        and not request.app.state.vllm_config.model_config.supports_multimodal_inputs
    ):
        raise Refusal.of(fields[0], "cannot be used, as this model takes only text")
    try:
        yield
    except (msgspec.DecodeError, *shapes.SHAPE_ERRORS) as error:
        if fields:
            raise Refusal.of(fields[0], f"cannot be decoded: {error}") from error
        raise


async def _check_tool_results(request: Request) -> None:
    shapes.check_tool_results(await request.json())


async def _check_fields(request: Request) -> None:
    """The handler gets this same object, so it sees a change to the body."""
    body = None
    with suppress(ValueError):  # Not JSON, which the route reports.
        body = await request.json()
    if not isinstance(body, dict) or not is_upstream_inference(request.scope):
        return
    if get_route_path(request.scope) == INVOCATIONS:
        invocations.name_adapter(body, request.headers)
    ignored.check(body, is_chat(request.scope, body), request.app.state.args)


async def _unenforced(params: SamplingParams, state: State) -> list[str]:
    outputs = params.structured_outputs
    assert outputs is not None
    # A stream is not admitted yet, so no back end has been chosen for it.
    backend = outputs._backend or await compiling.rehearse(
        outputs, state.vllm_config, state.online_renderer.renderer.tokenizer
    )
    return schemas.unenforced(outputs, backend)


class UnenforcedHeader:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)

        async def send_with_header(message: Message) -> None:
            if (
                watch.params is not None
                and message.get("status") == HTTPStatus.OK
                and (keywords := await _unenforced(watch.params, scope["app"].state))
            ):
                MutableHeaders(scope=message)[HEADER] = ", ".join(keywords)
            await send(message)

        with grammar_watch.watching() as watch:
            await self._app(scope, receive, send_with_header)


def attach(app: FastAPI) -> None:
    for route in app.routes:
        if not isinstance(route, APIRoute):
            continue
        models = _UNDECLARED.get(route.path) or [
            model
            for body in route.dependant.body_params
            if not isinstance(body.field_info, Form)
            for model in _models(body.field_info.annotation)
        ]
        checks: list[Callable[..., Any]] = (
            [_blame(models), _check_fields] if models else []
        )
        if models and route.path == _TOKENS_PATH:
            checks.append(_check_media)
        if models and route.path.startswith("/v1/messages"):
            checks.append(_check_tool_results)
        route.dependant.dependencies.extend(
            get_parameterless_sub_dependant(
                depends=Depends(check, scope="function"), path=route.path
            )
            for check in checks
        )
    app.add_middleware(UnenforcedHeader)
