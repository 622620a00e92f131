"""Name the field at fault when a request's JSON has the wrong shape.

Upstream's validators look into a body before pydantic has checked the types, and so
raise plain errors. pydantic, in turn, checks the parts of a message only as they are
read. The caller would get a 500, or a 400 that names no field.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Annotated, Any

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, TypeAdapter, ValidationError

from vllm.exceptions import VLLMValidationError
from vllm.guards.refusal import Refusal

# What Python raises for a value of the wrong type.
SHAPE_ERRORS = (AttributeError, LookupError, TypeError)


def names_no_field(error: Exception) -> bool:
    if isinstance(error, ValidationError):
        return any(map(_is_index, (entry["loc"][:1] for entry in error.errors())))
    if isinstance(error, RequestValidationError):
        entries = (entry for entry in error.errors() if isinstance(entry, dict))
        return any(_is_index(entry["loc"][1:2]) for entry in entries)
    return isinstance(error, SHAPE_ERRORS)


def _is_index(location: tuple[Any, ...]) -> bool:
    return bool(location) and isinstance(location[0], int)


def _nodes(value: Any) -> Iterator[Any]:
    """Every nested value. pydantic checks some of them only when they are read."""
    yield value
    if isinstance(value, dict | BaseModel):
        value = list(dict(value).values())
    if isinstance(value, list | Iterator):
        for item in value:
            yield from _nodes(item)


@cache
def _adapter(model: type[BaseModel], name: str) -> TypeAdapter:
    field = model.model_fields[name]
    annotation: Any = Annotated[field.annotation, *field.metadata, None]
    return TypeAdapter(annotation)


def _breaks_parsing(model: type[BaseModel], body: dict[str, Any]) -> bool:
    try:
        list(_nodes(model.model_validate(body)))
    except (ValidationError, VLLMValidationError, *SHAPE_ERRORS) as error:
        return names_no_field(error)
    return False


def _flaw(model: type[BaseModel], name: str, value: Any) -> str | None:
    try:
        list(_nodes(_adapter(model, name).validate_python(value)))
    except ValidationError as error:
        return error.errors()[0]["msg"]
    except (VLLMValidationError, *SHAPE_ERRORS):
        return "Something in it has the wrong type"
    return None


def misshapen(models: Sequence[type[BaseModel]], body: Any) -> Refusal | None:
    """The refusal, or None if the body is sound and so the fault is the server's."""
    if not isinstance(body, dict):
        return Refusal("The request's body must be a JSON object.")
    for model in (model for model in models if _breaks_parsing(model, body)):
        for name in (name for name in body if name in model.model_fields):
            if flaw := _flaw(model, name, body[name]):
                return Refusal.of(name, f"has the wrong shape: {flaw}")
        # The faulty field's type allows anything, and only a validator checks it. Find
        # it by leaving out each field in turn.
        for name in body:
            if not _breaks_parsing(model, {k: body[k] for k in body if k != name}):
                return Refusal.of(name, "has the wrong shape")
    return None


def _objects(parent: Any, key: str) -> list[dict[str, Any]]:
    items = parent.get(key) if isinstance(parent, dict) else None
    return [i for i in items if isinstance(i, dict)] if isinstance(items, list) else []


def check_tool_results(body: Any) -> None:
    """Check the parts of tool results before the route of Anthropic's API runs.

    They have no declared type, and that route catches its own errors, so they cannot be
    explained afterwards.
    """
    parts = (
        part
        for message in _objects(body, "messages")
        if message.get("role") == "user"
        for block in _objects(message, "content")
        if block.get("type") == "tool_result"
        for part in _objects(block, "content")
    )
    for part in parts:
        for kind, key, shape in (("text", "text", str), ("image", "source", dict)):
            if part.get("type") == kind and not isinstance(
                part.get(key, shape()), shape
            ):
                rule = f"has a tool result whose {key} has the wrong shape"
                raise Refusal.of("messages", rule)
