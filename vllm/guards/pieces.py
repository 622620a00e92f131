"""Find the pieces of an answer that a JSON schema governs."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm.guards.grammar_watch import ToolUse
from vllm.sampling_params import StructuredOutputsParams

# It reads control characters in a string, as some grammars do.
_LENIENT = json.JSONDecoder(strict=False, parse_int=str)


@dataclass(frozen=True)
class Piece:
    subject: str
    text: str
    schemas: list[Any]
    """It must fit one of them."""


def _is_json(form: Any) -> bool:
    is_schema = isinstance(form, dict) and "json_schema" in form
    return is_schema and form.get("style", "json") == "json"


def _tags(node: Any) -> Iterator[tuple[str, Any]]:
    """The opening text and the schema of each tag that holds plain JSON."""
    if isinstance(node, list):
        for item in node:
            yield from _tags(item)
    elif isinstance(node, dict) and "json_schema" not in node:
        begin = node.get("begin")
        if "schema" in node:  # The older form of a tag.
            yield node["begin"], node["schema"]
        elif isinstance(begin, str) and begin and _is_json(node.get("content")):
            yield begin, node["content"]["json_schema"]
        else:
            yield from _tags(list(node.values()))


def _tagged(tag: Any, text: str) -> Iterator[Piece]:
    schemas: dict[str, list[Any]] = {}
    for begin, schema in _tags(tag):
        schemas.setdefault(begin, []).append(schema)
    begins = sorted(filter(None, schemas), key=len, reverse=True)
    opening = re.compile(rf"({'|'.join(map(re.escape, begins))})\s*")
    end = 0
    while begins and (found := opening.search(text, end)):
        start = end = found.end()
        # Where no JSON follows, the grammar took these letters for free text.
        with suppress(ValueError, RecursionError):
            _, end = _LENIENT.raw_decode(text, start)
            subject = f"The JSON after {found[1]!r}"
            yield Piece(subject, text[start:end], schemas[found[1]])


def calls(tools: ToolUse, text: str, token_ids: list[int]) -> Iterator[Piece]:
    """The calls as the caller will get them, since a model may write them as XML."""
    if not (schemas := tools.strict_schemas):
        return
    *_, found = tools.parser.parse(text, tools.request, True, token_ids)
    for call in found or ():
        if call.name in schemas:
            subject = f"The call of the tool {call.name!r}"
            yield Piece(subject, call.arguments, [schemas[call.name]])


def _is_all_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        _LENIENT.decode(text)
        return True
    return False


def find(
    outputs: StructuredOutputsParams,
    tools: ToolUse | None,
    whole: str,
    constrained: str,
    token_ids: list[int],
) -> list[Piece]:
    """`constrained` is the end of `whole`, from where the grammar applied."""
    if outputs.structural_tag is None:
        schema = {"type": "object"} if outputs.json is None else outputs.json
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return [Piece("The answer", constrained, [schema])]

    tag = json.loads(outputs.structural_tag)
    form = tag.get("format", {})
    # Beside tools, upstream makes a response format the last of two alternatives.
    if tools is not None and form.get("type") == "or" and _is_all_json(constrained):
        form = form["elements"][-1]
    if _is_json(form):
        return [Piece("The answer", constrained, [form["json_schema"]])]
    pieces = list(_tagged(tag, constrained))
    if tools is not None and not pieces:
        pieces += calls(tools, whole, token_ids)
    return pieces
