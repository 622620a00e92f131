"""Find the grammar of the HTTP request being served, on whichever route.

A stream's headers leave before the engine admits its request, and each route builds its
sampling parameters in its own way. All build them before they answer, though.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams


@dataclass
class Watch:
    # The last with a grammar. Any earlier ones were made to check a part of the body.
    params: "SamplingParams | None" = None


_CURRENT: ContextVar[Watch | None] = ContextVar("grammar_watch", default=None)


@contextmanager
def watching() -> Iterator[Watch]:
    token = _CURRENT.set(watch := Watch())
    try:
        yield watch
    finally:
        _CURRENT.reset(token)


def notice(params: "SamplingParams") -> None:
    if params.structured_outputs is not None and (watch := _CURRENT.get()):
        watch.params = params
