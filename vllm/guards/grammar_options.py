"""Honour or refuse the options in a request's `structured_outputs`.

Upstream parses them, but its back ends read only the server's.
"""

from copy import copy
from typing import TYPE_CHECKING, Any

from vllm.fork.conventions import conventions
from vllm.guards.refusal import Refusal

if TYPE_CHECKING:
    from vllm.sampling_params import StructuredOutputsParams


def _whitespace_field(outputs: "StructuredOutputsParams | None") -> str | None:
    """The field that asks for other whitespace than the back end's own, if one does."""
    if outputs is None or not conventions().honours_grammar_options:
        return None
    if outputs.whitespace_pattern is not None:
        return "whitespace_pattern"
    return "disable_any_whitespace" if outputs.disable_any_whitespace else None


def check(outputs: "StructuredOutputsParams | None") -> None:
    """Call it after upstream's checks choose the back end."""
    if outputs is None or not (field := _whitespace_field(outputs)):
        return
    if outputs.whitespace_pattern:
        raise Refusal.of(field, 'can only be "", which allows no whitespace')
    if outputs.structural_tag is not None:
        raise Refusal.of(field, "cannot be combined with structural_tag")
    if outputs.json is not None and outputs._backend == "outlines":
        raise Refusal.of(field, "is not supported by this schema's back end, outlines")


def refuse_beside_tools(outputs: "StructuredOutputsParams | None") -> None:
    if field := _whitespace_field(outputs):
        raise Refusal.of(field, "cannot be combined with a grammar for tools")


def apply(backend: Any, outputs: "StructuredOutputsParams") -> Any:
    """In the engine core: a view of `backend` with this request's options."""
    view = copy(backend)
    if _whitespace_field(outputs):
        view.disable_any_whitespace = True
    # Only guidance reads it. The others add no key that a schema does not allow.
    if outputs.disable_additional_properties and conventions().honours_grammar_options:
        view.disable_additional_properties = True
    return view
