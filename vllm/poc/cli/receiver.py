"""Receive one round's callbacks."""

import ipaddress
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from yarl import URL

from vllm.fork.commands.report import CommandError
from vllm.poc.cli.recording import Answers, answers_of

# Well above a callback of 10,000 decode chains.
_MAX_BODY_BYTES = 256 << 20
_LOOPBACK = URL("http://127.0.0.1")


def _address(url: URL) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(url.host or "")
    except ValueError:
        return ipaddress.ip_address("127.0.0.1") if url.host == "localhost" else None


def is_local(server: URL) -> bool:
    address = _address(server)
    return bool(address and (address.is_loopback or address.is_unspecified))


def check_reachable(server: URL, listen: URL | None, seen_as: URL | None) -> None:
    if seen_as:
        return
    if listen is None and not is_local(server):
        raise CommandError(
            f"a server on {server.host} cannot call back to this machine's loopback; "
            "give --listen with an address that it reaches, or --no-round"
        )
    if listen and (own := _address(listen)) and own.is_unspecified:
        raise CommandError(f"--listen {own} needs --callback-url")


@asynccontextmanager
async def receiving(
    answers: Answers, decode: bool, listen: URL | None, seen_as: URL | None
) -> AsyncIterator[URL]:
    """Add to `answers` whatever is posted under the URL that this yields."""

    async def on_generated(request: web.Request) -> web.Response:
        try:
            batch = answers_of((await request.json())["artifacts"], decode)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise web.HTTPBadRequest from None
        if any(type(nonce) is not int for nonce in batch):
            raise web.HTTPBadRequest
        answers.update(batch)
        return web.json_response({"status": "OK"})

    # Only the server learns the path, so nobody else can add to the file.
    secret = secrets.token_hex(16)
    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    app.router.add_post(f"/{secret}/generated", on_generated)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    listen = listen or _LOOPBACK
    assert listen.host is not None
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        address = listen.host, listen.explicit_port or 0
        sock = socket.create_server(address, family=family)
    except OSError as error:
        cause = error.strerror
        raise CommandError(f"cannot listen on {listen.authority}: {cause}") from None
    with sock:
        await runner.setup()
        try:
            await web.SockSite(runner, sock).start()
            yield (seen_as or listen.with_port(sock.getsockname()[1])) / secret
        finally:
            await runner.cleanup()
