"""One attempt at one callback, on the server's one HTTP session."""

import asyncio
import random
import time
from enum import StrEnum
from http import HTTPStatus
from typing import Any
from weakref import WeakValueDictionary

import aiohttp
import orjson
from yarl import URL

from vllm.config.poc import PocConfig
from vllm.logger import init_logger
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.urls import GuardedResolver, RefusedUrl, for_log

logger = init_logger(__name__)

MAX_CONNECTIONS = 256
_FIRST_DELAY = 0.25
_SECONDS_BETWEEN_WARNINGS = 30.0
_PASSING_4XX = {
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_EARLY,
    HTTPStatus.TOO_MANY_REQUESTS,
}


class Outcome(StrEnum):
    DELIVERED = "delivered"
    FAILED = "failed"  # Worth another try.
    REJECTED = "rejected"


def backoff(num_failures: int, longest: float) -> float:
    """Seconds to wait: doubling, with jitter so that nodes do not retry together."""
    delay = min(longest, _FIRST_DELAY * 2 ** min(num_failures, 20))
    return random.uniform(delay / 2, delay)


def _outcome_of(status: int) -> Outcome:
    if 200 <= status < 300:
        return Outcome.DELIVERED
    return (
        Outcome.FAILED if status >= 500 or status in _PASSING_4XX else Outcome.REJECTED
    )


class Transport:
    def __init__(self, config: PocConfig, metrics: Metrics) -> None:
        self._config = config
        self._metrics = metrics
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=MAX_CONNECTIONS,
                resolver=GuardedResolver(aiohttp.ThreadedResolver()),
            ),
            timeout=aiohttp.ClientTimeout(total=config.callback_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"},
        )
        # Each receiver has its own limit, so that a dead one holds up no other.
        self._slots: WeakValueDictionary[URL, asyncio.Semaphore] = WeakValueDictionary()
        self._next_warning = dict.fromkeys(Outcome, 0.0)

    async def post(self, url: URL, payload: dict[str, Any]) -> Outcome:
        slots = self._slots.setdefault(
            url.origin(), asyncio.Semaphore(self._config.callback_max_concurrent)
        )
        try:
            async with (
                slots,
                self._session.post(
                    url, data=orjson.dumps(payload), allow_redirects=False
                ) as response,
            ):
                outcome, cause = _outcome_of(response.status), f"HTTP {response.status}"
        except RefusedUrl as error:
            outcome, cause = Outcome.REJECTED, str(error)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # A ValueError is final, except for a certificate error. That is an OSError
            # too, and may be temporary.
            is_final = isinstance(error, ValueError) and not isinstance(error, OSError)
            outcome = Outcome.REJECTED if is_final else Outcome.FAILED
            # The error's own text could reveal secrets in the URL.
            cause = type(error).__name__
        self._metrics.attempts.labels(outcome).inc()
        now = time.monotonic()
        if outcome != Outcome.DELIVERED and now >= self._next_warning[outcome]:
            self._next_warning[outcome] = now + _SECONDS_BETWEEN_WARNINGS
            logger.warning("PoC callback to %s %s: %s", for_log(url), outcome, cause)
        return outcome

    async def close(self) -> None:
        await self._session.close()
