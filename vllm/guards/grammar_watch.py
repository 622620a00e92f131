"""Find the grammar of the HTTP request being served, on whichever route.

`routes` needs it for a response header, but a stream's headers leave before the engine
admits its request. Each route builds its sampling parameters in its own way, though
always before it answers, so they are noticed as they are built. `answers` needs the
request's tools too, which the sampling parameters do not hold.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vllm.guards import grammar_options

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams


@dataclass(frozen=True)
class ToolUse:
    """A request that has tools, and a parser for its answer."""

    request: Any
    parser: Any

    @property
    def strict_schemas(self) -> dict[str, Any]:
        functions = [getattr(tool, "function", tool) for tool in self.request.tools]
        return {
            each.name: each.parameters
            for each in functions
            if getattr(each, "strict", None) and getattr(each, "parameters", None)
        }


@dataclass
class Watch:
    # The last parameters with a grammar. Earlier ones only checked part of the body.
    params: "SamplingParams | None" = None
    tools: ToolUse | None = None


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


def adjust(request: Any, parser: Any) -> Any:
    """Let `parser` make the request's grammar from its tools."""
    given = request.structured_outputs
    request = parser.adjust_request(request=request)
    if request.tools and request.structured_outputs is not given:
        grammar_options.refuse_beside_tools(given)
    if request.tools and (watch := _CURRENT.get()):
        watch.tools = ToolUse(request, parser)
    return request


def tool_use() -> ToolUse | None:
    watch = _CURRENT.get()
    return watch.tools if watch else None
