"""Limit the time that a grammar takes to compile.

The API server converts a grammar on its event loop, and a small schema can make that
take exponential time. So a helper that can be killed tries each conversion first, and
the server repeats it only for its error or its change to the grammar. The engine core
then fits the grammar to the vocabulary, in a thread that gets a deadline.
"""

import asyncio
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import wraps
from http import HTTPStatus
from importlib import import_module
from typing import Any, TypeVar

from cachetools import TTLCache, cached

from vllm import envs
from vllm.config import VllmConfig
from vllm.exceptions import GracefulHTTPError
from vllm.fork.conventions import conventions
from vllm.guards.bounded import MAX_BYTES, Helpers, Overrun
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

T = TypeVar("T")

# Fitting may take this many times as long as converting.
FIT_FACTOR = 6
# A thread past its deadline cannot be stopped, and keeps its cores and its memory.
MAX_OVERDUE = 8
_LIBRARIES = ("xgrammar", "llguidance", "outlines_core.json_schema")

_HELPERS = Helpers()
_THREADS = ThreadPoolExecutor(max_workers=2, thread_name_prefix="grammar-trial")
_REHEARSED: TTLCache[tuple[bytes, str], str | None] = TTLCache(maxsize=1024, ttl=300)


class _Trial(Enum):
    PASSED = auto()
    """The check raised nothing and changed nothing, so it need not run again."""
    QUICK = auto()
    OVERRAN = auto()


class TooSlow(GracefulHTTPError):
    """No `VLLMValidationError`, which upstream would answer by another conversion."""

    def __init__(self, message: str, is_transient: bool = False) -> None:
        is_ours = is_transient or conventions().blames_own_limits
        status = HTTPStatus.SERVICE_UNAVAILABLE if is_ours else HTTPStatus.BAD_REQUEST
        super().__init__(message, status)
        code = "grammar_timeout" if is_ours else "validation_error"
        self.request_error = RequestError(code, message, retryable=is_ours)
        """What the scheduler sends to the API server."""


def _too_slow(limit: str) -> TooSlow:
    return TooSlow(
        f"Compiling the grammar takes more than the limit of {limit}. Simplify "
        "structured_outputs, response_format or the tools' schemas."
    )


def _seconds() -> int:
    """Upstream's limit for a regex, which here holds for every grammar. 0 is none."""
    return max(envs.VLLM_REGEX_COMPILATION_TIMEOUT_S, 0)


def _digest(outputs: StructuredOutputsParams) -> bytes:
    return hashlib.sha256(repr(replace(outputs)).encode()).digest()


def _attempt(limited: Any, outputs: StructuredOutputsParams) -> _Trial:
    # Upstream's own limit would leave its thread running in the helper.
    envs.VLLM_REGEX_COMPILATION_TIMEOUT_S = 0
    with suppress(Exception):  # The real call will report it.
        before = _digest(outputs)
        limited.__wrapped__(SamplingParams(structured_outputs=outputs))
        if _digest(outputs) == before:
            return _Trial.PASSED
    return _Trial.QUICK


def tried_first(validate: Callable[..., None]) -> Callable[..., None]:
    """For upstream's functions that check a request's grammar by converting it."""

    @cached(TTLCache(maxsize=4096, ttl=600), key=_digest, lock=threading.Lock())
    def tried(outputs: StructuredOutputsParams) -> _Trial:
        # A helper that is forked in the middle of an import would wait for it for ever.
        for name in _LIBRARIES:
            import_module(name)
        with suppress(Overrun):
            return _HELPERS.call(_seconds(), _attempt, limited, outputs)
        return _Trial.OVERRAN

    @wraps(validate)
    def limited(params: SamplingParams, *args: Any, **kwargs: Any) -> None:
        if (outputs := params.structured_outputs) is not None and _seconds():
            if (trial := tried(outputs)) is _Trial.OVERRAN:
                raise _too_slow(f"{_seconds()} s or {MAX_BYTES >> 30} GiB")
            # The trial had no other argument, such as a tokenizer.
            is_alike = all(each is None for each in (*args, *kwargs.values()))
            if trial is _Trial.PASSED and is_alike:
                return
        validate(params, *args, **kwargs)

    return limited


async def rehearse(
    outputs: StructuredOutputsParams, config: VllmConfig, tokenizer: Any
) -> str | None:
    """Run upstream's checks of a grammar off the event loop, so that the real ones find
    their trials done. Returns the back end that they choose, unless they fail."""

    def check() -> str | None:
        with suppress(Exception):  # The real checks will report it.
            copy = replace(outputs)
            SamplingParams(structured_outputs=copy).verify(
                config.model_config, None, config.structured_outputs_config, tokenizer
            )
            return copy._backend
        return None

    try:
        key = _digest(outputs), config.structured_outputs_config.backend
    except RecursionError:
        return None
    with suppress(KeyError):
        return _REHEARSED[key]
    backend = await asyncio.get_running_loop().run_in_executor(_THREADS, check)
    _REHEARSED[key] = backend
    return backend


def with_deadline(create: Callable[..., T]) -> Callable[..., T]:
    """For the function that the engine core's few compiling threads run."""
    overdue: set[Future[T]] = set()

    def run(future: Future[T], *args: Any) -> None:
        try:
            future.set_result(create(*args))
        except Exception as error:
            future.set_exception(error)

    @wraps(create)
    def limited(*args: Any) -> T:
        if len(overdue) >= MAX_OVERDUE:
            message = "The server is still compiling grammars that ran past their limit"
            raise TooSlow(message, is_transient=True)
        seconds = FIT_FACTOR * _seconds()
        future: Future[T] = Future()
        thread = threading.Thread(target=run, args=(future, *args), daemon=True)
        thread.start()
        thread.join(seconds or None)
        if future.done():
            return future.result()
        overdue.add(future)
        future.add_done_callback(overdue.discard)
        raise _too_slow(f"{seconds} s")

    return limited
