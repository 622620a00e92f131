"""Sample from one or several vLLM servers, stock ones included."""

import asyncio
import base64
import hashlib
import io
import random
from collections.abc import Mapping, Sequence
from functools import partial
from http import HTTPStatus
from itertools import count
from typing import Any, Self

import aiohttp
import numpy as np
import orjson
from yarl import URL

from vllm.tinker import mapping
from vllm.tinker.errors import NaNError, SampleError
from vllm.tinker.results import Call, Choice, Position
from vllm.tinker.schemas import Json, SampleRequest
from vllm.tinker.scores import FLOOR

CONNECT_TIMEOUT_S = 10.0
FIRST_PAUSE_S = 0.5
MAX_PAUSE_S = 10.0

# A stock server's 400 for NaN among a prompt's logprobs.
_UNWRITABLE = b"Out of range float values are not JSON compliant"
_PASSING = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


def _base_url(text: str) -> str:
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f"urls: {text!r} is not an http or https URL")
    return text.rstrip("/")


def _cause(content: bytes) -> str:
    try:
        return str(orjson.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return content[:500].decode(errors="replace")


def _choice(choice: Json) -> Choice:
    positions = []
    for step in (choice["logprobs"] or {}).get("content") or ():
        # Stock writes the floor for NaN too, and no token that unlikely is sampled.
        if step["logprob"] <= FLOOR:
            raise NaNError
        entries = [step, *(step.get("top_logprobs") or ())]
        positions.append({entry["token_id"]: entry["logprob"] for entry in entries})
    versions = choice.get("weight_versions")
    return Choice(choice["finish_reason"], choice["token_ids"], positions, versions)


def _prompt_position(token: int, row: Json | None) -> Position:
    if not row:
        return {}
    return {int(key): row[key]["logprob"] for key in (str(token), *row)}


def _call_of(body: Json, reply: Json) -> Call:
    rows = reply.get("prompt_logprobs") or ()
    saved = reply.get("prompt_token_id_logprobs")
    return Call(
        [_choice(choice) for choice in reply["choices"]],
        list(map(_prompt_position, body["token_ids"], rows)),
        np.load(io.BytesIO(base64.b64decode(saved))) if saved else None,
    )


class RemoteInferenceClient:
    """`sample()` takes and returns what `POST /sample` does. For one event loop.

    Args:
        urls: each server's root, such as `http://127.0.0.1:8000`.
        api_key: the servers' `--api-key`.
        timeout: seconds to wait for a sample once it is sent.
        max_retries: further tries after a lost connection, a 429, 502, 503 or 504.
        max_connections: samples in flight on each server. More wait their turn.
    """

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        api_key: str | None = None,
        timeout: float = 3600.0,
        max_retries: int = 5,
        max_connections: int = 512,
    ) -> None:
        given = [urls] if isinstance(urls, str) else urls
        self._urls = list(dict.fromkeys(map(_base_url, given)))
        if not self._urls:
            raise ValueError("urls: no server is given")
        if not (timeout > 0 and max_connections > 0 and max_retries >= 0):
            raise ValueError(
                "timeout and max_connections must be above 0, and max_retries 0 or more"
            )
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._timeout = timeout
        self._max_retries = max_retries
        self._max_connections = max_connections
        self._turns = count()
        self._jitter = random.Random()  # Leaves a trainer's seeded generator alone.
        self._session: aiohttp.ClientSession | None = None
        self._calls: set[asyncio.Task[Json]] = set()
        self._closed = False

    async def sample(self, payload: Mapping[str, Any]) -> Json:
        """Raises `SampleError`. Cancelling it frees the server."""
        if self._closed:
            raise RuntimeError("the client is closed")
        request = SampleRequest.parse(dict(payload))
        generate = partial(self._generate, self._route(request), request.headers)
        call = asyncio.create_task(mapping.sample(request, generate))
        self._calls.add(call)
        try:
            return await call
        finally:
            self._calls.discard(call)

    async def close(self) -> None:
        """Cancel the samples in flight, and close the connections."""
        self._closed = True
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        if self._session is not None:
            await self._session.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _route(self, request: SampleRequest) -> list[str]:
        """The servers to try, in order. A request's samples share a prefix cache."""
        if request.session_id is None:
            first = next(self._turns) % len(self._urls)
            return self._urls[first:] + self._urls[:first]

        # Rendezvous hashing: the same in every process, whatever the order of `urls`.
        def score(url: str) -> bytes:
            return hashlib.sha256(f"{url} {request.session_id}".encode()).digest()

        return [max(self._urls, key=score)]

    def _open(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                headers=self._headers,
                connector=aiohttp.TCPConnector(
                    limit=0,
                    limit_per_host=self._max_connections,
                    keepalive_timeout=4,  # The server hangs up after 5 s.
                ),
                timeout=aiohttp.ClientTimeout(
                    sock_connect=CONNECT_TIMEOUT_S, sock_read=self._timeout
                ),
            )
        return self._session

    async def _post(
        self, url: str, headers: dict[str, str], body: Json
    ) -> tuple[int, bytes]:
        try:
            async with self._open().post(
                url + mapping.GENERATE_PATH,
                data=orjson.dumps(body),
                headers=headers,
                allow_redirects=False,
            ) as reply:
                return reply.status, await reply.read()
        except aiohttp.SocketTimeoutError:
            return HTTPStatus.REQUEST_TIMEOUT, b"no reply in %g s" % self._timeout
        except aiohttp.ClientError as error:
            return HTTPStatus.BAD_GATEWAY, f"{type(error).__name__}: {error}".encode()

    async def _generate(
        self, urls: list[str], headers: dict[str, str], body: Json
    ) -> Call:
        pause = FIRST_PAUSE_S
        for attempt in range(self._max_retries + 1):
            if attempt:
                await asyncio.sleep(pause * self._jitter.uniform(0.75, 1))
                pause = min(2 * pause, MAX_PAUSE_S)
            url = urls[attempt % len(urls)]
            status, content = await self._post(url, headers, body)
            if status == HTTPStatus.OK:
                try:
                    return _call_of(body, orjson.loads(content))
                except orjson.JSONDecodeError:
                    status, content = HTTPStatus.BAD_GATEWAY, b"the reply is not JSON"
            if status == HTTPStatus.BAD_REQUEST and _UNWRITABLE in content:
                raise NaNError
            if status not in _PASSING:
                break
        raise SampleError(status, f"{URL(url).with_user(None)}: {_cause(content)}")
