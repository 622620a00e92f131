"""Say which parts of a request's JSON schemas its grammar will not enforce, or why a
tool's schema has no grammar at all."""

import json
import re
from collections.abc import Iterator
from typing import Any

from vllm.guards.refusal import Refusal
from vllm.logger import init_logger
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

logger = init_logger(__name__)

# As in `{"name": "f", `, `<invoke name="f">`, `<function=f>` and `<tool_call>f`.
_TOOL_NAME = re.compile(r'name"?[=:] ?"([^"]+)"|[=>]([^<>\s]+)>?\s*$')
_SOURCE_LOCATION = re.compile(r"\[[\d:]+\] \S+:\d+: ")


def _formats(node: Any, begin: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each schema's format in a structural tag, with the text that comes before it."""
    if isinstance(node, list):
        for item in node:
            yield from _formats(item, begin)
    elif isinstance(node, dict):
        if isinstance(node.get("begin"), str):
            begin = node["begin"]
        if "json_schema" in node:
            yield begin, node
        elif "schema" in node:  # The older form of a tag.
            yield begin, {"type": "json_schema", "json_schema": node["schema"]}
        else:
            yield from _formats(list(node.values()), begin)


def _schemas(outputs: StructuredOutputsParams) -> list[Any]:
    if outputs.structural_tag is not None:
        tag = json.loads(outputs.structural_tag)
        return [content["json_schema"] for _, content in _formats(tag)]
    if isinstance(outputs.json, str):
        return [json.loads(outputs.json)]
    return [] if outputs.json is None else [outputs.json]


def unenforced(outputs: StructuredOutputsParams, backend: str | None) -> list[str]:
    """The keywords that `backend` drops."""
    if backend is None:
        return []
    # This is imported late because it loads jsonschema.
    from vllm.guards import keywords

    return sorted(
        {
            key
            for schema in _schemas(outputs)
            for key in keywords.dropped(schema, backend)
        }
    )


def check(params: SamplingParams, strict: bool, request_id: str) -> None:
    """Call it after upstream's checks choose the back end."""
    if (outputs := params.structured_outputs) is None:
        return
    if not (keywords := ", ".join(unenforced(outputs, outputs._backend))):
        return
    # A replay is never refused: the network's validator would count that as a pass.
    if strict and not params.trace_decode_token_ids:
        raise Refusal(
            f"The grammar would not enforce these keywords of the schema: {keywords}. "
            "--strict-schemas refuses that, so remove or rewrite them.",
            parameter="structured_outputs",
        )
    logger.warning(
        "The grammar of request %r does not enforce these schema keywords: %s",
        request_id,
        keywords,
    )


def explain_tag(params: SamplingParams) -> Refusal | None:
    """Find the real reason why a tool's grammar does not compile.

    If xgrammar refuses it, upstream tries guidance. That cannot read such a structural
    tag at all, and upstream reports only this second failure.
    """
    import xgrammar

    outputs = params.structured_outputs
    tag = json.loads((outputs and outputs.structural_tag) or "{}")
    if "format" not in tag:
        return None
    for begin, content in [*_formats(tag), ("", tag["format"])]:
        try:
            xgrammar.Grammar.from_structural_tag(
                json.dumps({"type": "structural_tag", "format": content})
            )
        except RuntimeError as error:
            cause = _SOURCE_LOCATION.sub("", str(error)).strip()
            found = _TOOL_NAME.search(begin)
            name = (found[1] or found[2]) if found else begin
            subject = f"The schema of the tool {name!r}" if name else "The grammar"
            return Refusal(
                f"{subject} cannot be compiled by xgrammar: {cause[:500]}",
                parameter="tools",
            )
    return Refusal.of("tools", "need the xgrammar back end for their grammar")
