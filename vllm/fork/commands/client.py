"""A client of one server. Every failure becomes a one-line error that names it."""

import json
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import aiohttp
from yarl import URL

from vllm.fork.commands.report import CommandError

CONTROL_SECONDS = 20
WORK_SECONDS = 3600
_MAX_QUOTED = 500

Reply = dict[str, Any]


class Refused(CommandError):
    """The server answered, and not with 200."""

    def __init__(self, message: str, status: int, reply: Reply) -> None:
        super().__init__(message)
        self.status = status
        self.reply = reply


def _unwrapped(text: Any) -> Reply:
    """An error's JSON object. A proxy may put the server's in its own `detail`."""
    with suppress(ValueError, TypeError):
        if isinstance(reply := json.loads(text), dict):
            return _unwrapped(reply.get("detail")) or reply
    return {}


class Client:
    """Each call has a connection of its own, so there is nothing to close.

    A server may close an idle connection under a POST, which would then be lost.
    """

    def __init__(
        self,
        url: URL,
        api_key: str | None,
        name: str | None = None,
        use_proxy: bool = False,
    ) -> None:
        """`use_proxy` follows `HTTP_PROXY` and its kin."""
        self.url = url
        self.api_key = api_key
        self.name = name or str(url.with_user(None)).rstrip("/")
        self._use_proxy = use_proxy

    def cause(self, path: str, status: int, reply: Reply) -> str | None:
        """Why the server refused. With None, its whole reply is quoted."""
        if status == HTTPStatus.UNAUTHORIZED:
            return "it needs the right --api-key"
        match reply.get("detail") or reply.get("error"):
            case str(message) | {"message": str(message)}:
                return message
        return None

    async def fetch(self, path: str, body: Any = None, seconds: float = 0) -> bytes:
        """GET, or POST if there is a body."""
        key, seconds = self.api_key, seconds or CONTROL_SECONDS
        try:
            async with (
                aiohttp.ClientSession(trust_env=self._use_proxy) as session,
                session.request(
                    "GET" if body is None else "POST",
                    self.url / path.lstrip("/"),
                    json=body,
                    headers={"Authorization": f"Bearer {key}"} if key else {},
                    timeout=aiohttp.ClientTimeout(seconds, connect=CONTROL_SECONDS),
                    allow_redirects=False,
                ) as response,
            ):
                status, content = response.status, await response.read()
        except TimeoutError:
            raise CommandError(f"{self.name} did not answer {path} in time") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise CommandError(f"no answer from {self.name}: {error}") from None
        if status == HTTPStatus.OK:
            return content
        reply = _unwrapped(text := content.decode(errors="replace"))
        cause = (self.cause(path, status, reply) or text)[:_MAX_QUOTED]
        message = f"{self.name} answered {status} to {path}: {cause}"
        raise Refused(message, status, reply)

    async def call(
        self, path: str, body: Any = None, *, needs: str, seconds: float = 0
    ) -> Reply:
        """The reply, which must be an object with the key `needs`."""
        text = (await self.fetch(path, body, seconds)).decode(errors="replace")
        with suppress(ValueError):
            if isinstance(reply := json.loads(text), dict) and needs in reply:
                return reply
        raise CommandError(
            f"{self.name} answered {path} without {needs!r}: {text[:200]}"
        )

    async def call_if_served(
        self, path: str, body: Any = None, *, needs: str, seconds: float = 0
    ) -> Reply | None:
        """Like `call`, but None for a 404."""
        try:
            return await self.call(path, body, needs=needs, seconds=seconds)
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None
