"""Why an honest answer may fail its audit: the log lacks what the replay needs.

Such an answer is skipped. That is no way out for a cheat, since a log with many skipped
answers gets no verdict, and an answer that breaks its own schema is in no doubt.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import jsonschema  # type: ignore[import-untyped]
from pydantic_core import from_json
from referencing import Registry
from referencing.exceptions import Unresolvable

from vllm.poc.cli.audit.chats import Answer, nested
from vllm.poc.cli.audit.texts import Message

_SORTED = (
    "the log's keys are sorted, but the grammar and the prompt follow the order that "
    "they had in the request; save requests as they were sent"
)
_ROUNDED = "its seed may have been rounded by a tool that saves numbers as floats"
_OTHER_PROMPT = (
    "the executor ran another prompt than this server builds; compare their chat "
    "templates, and save requests as they were sent"
)
_SCHEMA_FIELDS = ("response_format", "structured_outputs", "tools")
# Every grammar enforces these. It may drop others, which an honest answer then breaks.
_OF_ANY_PART = {"type", "additionalProperties"}
_OF_A_WHOLE = _OF_ANY_PART | {"required", "enum", "const"}
_DROPPED = {"allOf", "then", "else", "dependentSchemas", "patternProperties"}
_CONTROL = re.compile(r"[\x00-\x1f]")


def _is_sorted(keys: Any) -> bool:
    """By the alphabet, or by length first, as PostgreSQL's jsonb does."""
    by_length = sorted(keys, key=lambda key: (len(key), key))
    return list(keys) in (sorted(keys), by_length)


def _may_have_lost_order(answer: Answer) -> bool:
    request = answer.request
    objects = [
        each
        for each, _ in nested([request.get(name) for name in _SCHEMA_FIELDS])
        if isinstance(each, dict)
    ]
    if not all(map(_is_sorted, objects)):
        return False
    # The prompt holds the tools' JSON. With the executor's ids, a change would show.
    if request.get("tools") and answer.prompt_token_ids is None:
        return True
    properties = (each.get("properties") for each in objects)
    return any(isinstance(each, dict) and len(each) > 1 for each in properties)


def _may_be_rounded(seed: Any) -> bool:
    """A float is written in full, or with the fewest digits that tell it apart."""
    if not isinstance(seed, int | float) or not 2**53 <= abs(seed) <= 2**64:
        return False
    return seed in (float(seed), Decimal(repr(float(seed))))


def doubt(answer: Answer, prompt_differs: bool) -> str | None:
    if _may_have_lost_order(answer):
        return _SORTED
    if prompt_differs:
        return _OTHER_PROMPT
    return _ROUNDED if _may_be_rounded(answer.request.get("seed")) else None


def _schema(request: dict[str, Any]) -> Any:
    match request:
        case {"response_format": {"json_schema": {"schema": dict(schema)}}}:
            return schema
        case {"structured_outputs": {"json": dict(schema)}}:
            return schema
    return None


def _is_enforced(error: Any, keywords: set[str]) -> bool:
    if _DROPPED & set(error.relative_schema_path):
        return False
    if error.validator not in ("anyOf", "oneOf"):
        return error.validator in keywords
    broken = {
        e.relative_schema_path[0] for e in error.context if _is_enforced(e, keywords)
    }
    return len(broken) == len(error.validator_value)


def _content_faults(schema: Any, content: str, is_whole: bool) -> Iterator[str]:
    partial: Any = "off" if is_whole else "trailing-strings"
    try:
        # A grammar may let a control character into a string.
        value = from_json(_CONTROL.sub(" ", content), allow_partial=partial)
    except ValueError as error:
        if is_whole or not str(error).startswith("EOF"):
            yield "it is not JSON"
        return
    keywords = _OF_A_WHOLE if is_whole else _OF_ANY_PART
    # The empty registry keeps jsonschema from fetching a `$ref`.
    checker = jsonschema.Draft202012Validator(schema, registry=Registry())
    with suppress(jsonschema.SchemaError, Unresolvable, RecursionError):
        checker.check_schema(schema)
        for found in checker.iter_errors(value):
            if _is_enforced(found, keywords):
                yield f"{found.json_path} breaks {found.validator}"


def _call_faults(request: dict[str, Any], message: Message) -> Iterator[str]:
    """Only the names are checked, as the values' types are a parser's work."""
    if not message.calls:
        yield "it calls no tool"
    functions = [tool.get("function") or {} for tool in request.get("tools") or ()]
    schemas = {each.get("name"): each.get("parameters") or {} for each in functions}
    for name, text in message.calls:
        with suppress(ValueError, TypeError, RecursionError):
            if name not in schemas:
                yield "it calls an unknown tool"
            elif set(schemas[name].get("required", ())) - set(json.loads(text)):
                yield "a call lacks a required argument"


def breach(request: dict[str, Any], message: Message, is_whole: bool) -> str | None:
    """How the answer breaks its schema, in whatever order the schema's keys stood."""
    choice = request.get("tool_choice")
    if choice == "required" or isinstance(choice, dict):
        return next(_call_faults(request, message), None) if is_whole else None
    if (schema := _schema(request)) is None or message.calls:
        return None
    return next(_content_faults(schema, message.content, is_whole), None)


def vote_doubt(answer: Answer) -> str | None:
    """A vote needs no seed, and the network does hold another prompt against a host."""
    if not _may_have_lost_order(answer):
        return None
    message = answer.message and answer.message.without_echo(answer.request)
    is_broken = message and breach(answer.request, message, answer.is_whole)
    return None if is_broken else _SORTED
