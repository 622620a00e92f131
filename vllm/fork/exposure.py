"""Who can reach the routes that stop rounds, change the weights or hold sessions.

Without a key, only this machine can, unless the operator names an address. A web page
runs on this machine too, and a browser sends its POST even if CORS hides the reply. So
these routes refuse any page that the operator has not named.
"""

import ipaddress
from argparse import Namespace
from collections.abc import Collection, Sequence
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm import envs
from vllm.entrypoints.serve.exception_handling.error_response import (
    create_error_response,
)
from vllm.fork import registry
from vllm.logger import init_logger

logger = init_logger(__name__)

LOOPBACK = "127.0.0.1"


def choose_host(args: Namespace) -> None:
    flags = [f"--enable-{f.name}" for f in registry.enabled(args) if f.is_private]
    has_key = any(args.api_key or [envs.VLLM_API_KEY])  # As upstream decides it.
    only_renders = getattr(args, "subparser", None) == "launch"
    has_port = not (args.uds or args.headless)
    if flags and has_port and args.host is None and not (has_key or only_renders):
        args.host = LOOPBACK
        logger.warning(
            "Listening on %s only, since anyone who reached this server could use the "
            "routes of %s. To open it to other machines, give --api-key, or on a "
            "private network --host 0.0.0.0.",
            LOOPBACK,
            ", ".join(flags),
        )


def _is_own_page(origin: str, host: str | None) -> bool:
    """Whether this server served the page, as it does /docs.

    A DNS name proves nothing, since its owner can point it here after the page loads.
    """
    with suppress(ValueError):
        url = urlsplit(origin)
        if url.hostname != "localhost":
            ipaddress.ip_address(url.hostname or "")
        return url.netloc == host
    return False


class OriginGuard:
    def __init__(
        self, app: ASGIApp, routes: Sequence[BaseRoute], named: Collection[str]
    ) -> None:
        self._app = app
        self._routes = routes
        self._named = set(named) - {"*"}

    def _refuses(self, scope: Scope) -> bool:
        if scope["type"] != "http":
            return False
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None or origin in self._named:
            return False
        return not _is_own_page(origin, headers.get("host")) and any(
            route.matches(scope)[0] != Match.NONE for route in self._routes
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._refuses(scope):
            return await self._app(scope, receive, send)
        status = HTTPStatus.FORBIDDEN
        message = (
            "This route takes requests from a web page only if --allowed-origins names "
            'its origin, and "*" names none.'
        )
        reply = create_error_response(message, status.phrase, status)
        await JSONResponse(reply.model_dump(), status)(scope, receive, send)
