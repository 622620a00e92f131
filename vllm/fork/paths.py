"""Which routes need no API key, and which run the model.

A test walks the routes of upstream's app, and fails if a new release adds one that is
not classified.
"""

from http import HTTPStatus
from typing import Any

from starlette._utils import get_route_path
from starlette.types import Scope

from vllm.fork.registry import FEATURES

CHAT, INVOCATIONS = CHAT_ROUTES = "/v1/chat/completions", "/invocations"
"""The routes that may take a chat request."""

# None of these runs the model or changes the engine. Every other path needs the key.
OPEN = frozenset(
    (
        "/detokenize",
        "/docs",
        "/docs/oauth2-redirect",
        "/health",
        "/is_scaling_elastic_ep",
        "/kv_event_sources",
        "/load",
        "/metrics",
        "/openapi.json",
        "/ping",
        "/redoc",
        "/static",
        "/tokenize",
        "/tokenizer_info",
        "/version",
    )
)
_OPEN_FOLDERS = ("/metrics/", "/static/")

_INFERENCE_PREFIXES = ("/v1/", "/v2/", "/inference/", "/cohere/")
_INFERENCE_PATHS = (
    "/classify",
    "/generative_scoring",
    INVOCATIONS,
    "/pooling",
    "/rerank",
    "/score",
)
# These are under `_INFERENCE_PREFIXES`, but do not run the model.
_OTHER_SUFFIXES = (
    "render",
    "/count_tokens",
    "/cancel",
    "/abort_requests",
    "_lora_adapter",
    "/apply",
)
_OWN_INFERENCE_PATHS = {
    path: status
    for feature in FEATURES
    for path, status in feature.inference_paths.items()
}


def needs_key(path: str) -> bool:
    return path.removesuffix("/") not in OPEN and not path.startswith(_OPEN_FOLDERS)


def is_upstream_inference(scope: Scope) -> bool:
    if scope["type"] != "websocket" and scope.get("method") != "POST":
        return False
    path = get_route_path(scope)
    return path in _INFERENCE_PATHS or (
        path.startswith(_INFERENCE_PREFIXES) and not path.endswith(_OTHER_SUFFIXES)
    )


def is_inference(scope: Scope) -> bool:
    return is_upstream_inference(scope) or (
        scope.get("method") == "POST" and get_route_path(scope) in _OWN_INFERENCE_PATHS
    )


def is_chat(scope: Scope, body: dict[str, Any]) -> bool:
    """`/invocations` stands for chat if it has messages, and the model generates."""
    if (path := get_route_path(scope)) != INVOCATIONS:
        return path == CHAT
    handler = getattr(scope["app"].state, "openai_serving_chat", None)
    return "messages" in body and handler is not None


def busy_status(scope: Scope) -> HTTPStatus:
    """The status that tells this inference route's caller to come back later."""
    path = get_route_path(scope)
    return _OWN_INFERENCE_PATHS.get(path, HTTPStatus.SERVICE_UNAVAILABLE)
