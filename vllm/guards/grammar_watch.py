"""Find the grammar of the HTTP request being served, on whichever route.

`routes` needs it for a response header, but a stream's headers leave before the engine
admits its request. Each route builds its sampling parameters in its own way, though
always before it answers, so they are noticed as they are built.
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
    # The last parameters with a grammar. Earlier ones only checked part of the body.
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
