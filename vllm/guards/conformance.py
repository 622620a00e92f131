"""Say how a value breaks a JSON schema. It has no bound on its time: see `bounded`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from typing import Any

import jsonschema  # type: ignore[import-untyped]
import regex  # type: ignore[import-untyped]
from referencing import Registry

# For a schema that names no draft, or the wrong one: the first that it is sound in.
_DRAFTS = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft4Validator,
)
_MAX_CAUSE_LENGTH = 200


def _multiple_of(validator: Any, factor: Any, value: Any, _: Any) -> Iterator[Any]:
    """In decimal, as JSON has it. In binary, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and (
        Fraction(str(value)) % Fraction(str(factor))
    ):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {factor}")


def _pattern(validator: Any, pattern: str, value: Any, _: Any) -> Iterator[Any]:
    """`re` lacks `\\p{L}`, and the back ends differ on whether `\\w` is ASCII."""
    if validator.is_type(value, "string") and not any(
        regex.search(pattern, value, flag) for flag in (regex.UNICODE, regex.ASCII)
    ):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


_KEYWORDS = {
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    # Later drafts renamed it, but schemas that name no draft still use it.
    "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
}


@lru_cache(maxsize=64)
def _validator(text: str) -> Any:
    schema = json.loads(text)
    named = jsonschema.validators.validator_for(schema, default=_DRAFTS[0])
    if isinstance(schema, dict):
        schema.pop("$schema", None)  # A `$ref` to the root would undo `_KEYWORDS`.
    for draft in (named, *_DRAFTS):
        with suppress(jsonschema.SchemaError):
            draft.check_schema(schema, format_checker=None)
            break
    else:
        draft = named  # What is malformed may lie where the value never leads.
    # The empty registry keeps jsonschema from fetching a `$ref`.
    return jsonschema.validators.extend(draft, _KEYWORDS)(
        schema, registry=Registry(), format_checker=draft.FORMAT_CHECKER
    )


def _breach(schema: Any, value: Any) -> str | None:
    # Where a schema is malformed, or refers to another document, there is no verdict.
    with suppress(Exception):
        for error in _validator(json.dumps(schema)).iter_errors(value):
            keyword = error.validator or "false"
            cause = error.message[:_MAX_CAUSE_LENGTH]
            return f"breaks the keyword {keyword} at {error.json_path}: {cause}"
    return None


def breach(schemas: list[Any], value: Any) -> str | None:
    """None if `value` fits one of `schemas`."""
    found = [_breach(schema, value) for schema in schemas]
    return found[0] if all(found) else None
