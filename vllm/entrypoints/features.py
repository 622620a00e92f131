"""Join the features of `vllm.fork.registry` to the server: their flags and routes."""

import argparse
import os
from collections.abc import Collection
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, get_args

from starlette.requests import Request
from starlette.responses import JSONResponse

from vllm import envs
from vllm.config.features import Features
from vllm.entrypoints.serve.exception_handling.error_response import (
    create_error_response,
)
from vllm.fork import exposure, refusal_log, registry
from vllm.fork.aborts import AbortMiddleware
from vllm.fork.access import Access
from vllm.fork.bodies import BodyError
from vllm.fork.logprobs.deferred import DeferredParts
from vllm.logger import init_logger

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = init_logger(__name__)

# A host cannot give these as flags, since the network's image would then not start.
_VARIABLES = {
    "replay_mode": "POC_REPLAY_MODE",
    "sampling_noise": "POC_SAMPLING_NOISE",
    "self_check": "POC_SELF_CHECK",
}


def _settings() -> list[ModuleType]:
    return [import_module(f.settings) for f in registry.FEATURES if f.settings]


def add_cli_args(parser: argparse.ArgumentParser) -> None:
    from vllm.engine.arg_utils import get_kwargs

    group = parser.add_argument_group("Features", Features.__doc__)
    for name, kwargs in get_kwargs(Features).items():
        group.add_argument("--" + name.replace("_", "-"), **kwargs)
    for settings in _settings():
        settings.add_cli_args(parser)
    for name, variable in _VARIABLES.items():
        if value := os.environ.get(variable, "").strip():
            parser.set_defaults(**{name: value})


def resolve_cli_args(args: argparse.Namespace) -> None:
    for name, variable in _VARIABLES.items():
        choices = get_args(Features.__annotations__[name])
        if (value := getattr(args, name, choices[0])) not in choices:
            raise ValueError(f"{variable} must be one of {choices}, not {value!r}")
    for settings in _settings():
        settings.resolve_cli_args(args)
    for feature in registry.enabled(args):
        if feature.needs_one_server:
            _keep_one_server(args, feature)
    exposure.choose_host(args)


def _keep_one_server(args: argparse.Namespace, feature: registry.Feature) -> None:
    if args.grpc or envs.VLLM_USE_RUST_FRONTEND:
        raise ValueError(
            f"--enable-{feature.name} needs the Python HTTP server, not --grpc or the "
            "Rust one"
        )
    if not args.headless:
        if (args.api_server_count or 1) > 1:
            logger.warning("%s, so one API server runs.", feature.needs_one_server)
        args.api_server_count = 1


async def _refuse_body(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, BodyError)
    status = error.http_status
    reply = create_error_response(error.message, status.phrase, status, error.param)
    return JSONResponse(reply.model_dump(), status)


def attach(app: "FastAPI", supported_tasks: Collection[str]) -> None:
    app.add_exception_handler(BodyError, _refuse_body)
    app.add_middleware(DeferredParts)
    refusal_log.install()
    has_engine = set(supported_tasks) != {"render"}
    private = []
    for feature in registry.enabled(app.state.args):
        if feature.needs_engine and not has_engine:
            logger.info("This server has no engine, so it leaves %s out.", feature.name)
        elif feature.routes:
            before = [*app.routes]
            import_module(feature.routes).attach(app)
            if feature.is_private:
                private += [route for route in app.routes if route not in before]
    if has_engine:
        app.add_middleware(
            AbortMiddleware,
            count_rounds=lambda: Access.of(app.state.engine_client).num_takeovers,
        )
    if private:
        named = app.state.args.allowed_origins
        app.add_middleware(exposure.OriginGuard, routes=private, named=named)
