"""Show a tool parser the types that `$ref` and `const` give an argument.

A model that calls tools in XML writes every value as text, and the parser converts it
by its schema's type. Upstream finds none behind these keywords, and returns a string.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any
from urllib.parse import unquote

from vllm.fork.conventions import conventions

Schema = dict[str, Any]

_BRANCHES = ("anyOf", "oneOf", "allOf")
# A stream's parser asks again for each token, so the search is kept short.
_MAX_NODES = 256


def _target(root: Schema, reference: Any) -> Any:
    with suppress(AttributeError, LookupError, TypeError):
        start, *steps = unquote(reference).split("/")
        node = root
        for step in steps:
            node = node[step.replace("~1", "/").replace("~0", "~")]
        return node if start == "#" else None
    return None


def _alternatives(root: Schema, node: Schema) -> list[Schema]:
    """`node`, and each schema that it leads to for the same value."""
    found: dict[int, Schema] = {}
    pending = [node]
    while pending and len(found) < _MAX_NODES:
        if isinstance(each := pending.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            pending.append(_target(root, each.get("$ref")))
            for key in _BRANCHES:
                pending += each[key] if isinstance(each.get(key), list) else []
    return list(found.values())


def _typed(root: Schema, node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    view = dict(node)
    if isinstance(members := node.get("properties"), dict):
        view["properties"] = {key: _typed(root, each) for key, each in members.items()}
    if "items" in node:
        view["items"] = _typed(root, node["items"])
    alternatives = _alternatives(root, node)
    if not any(each.keys() & {"$ref", "const"} for each in alternatives):
        return view
    types = [
        {"enum": [each["const"]]}
        if "const" in each
        else {key: each[key] for key in ("type", "enum") if key in each}
        for each in alternatives
    ]
    view = {key: value for key, value in view.items() if key not in _BRANCHES}
    return view | {"anyOf": list(filter(None, types))}


def resolved(find: Callable[..., Schema]) -> Callable[..., Schema]:
    """For upstream's `find_tool_properties`."""

    @wraps(find)
    def call(tools: Any, tool_name: str) -> Schema:
        properties = find(tools, tool_name)
        if not conventions().resolves_tool_types:
            return properties
        if not properties or not isinstance(properties, dict):
            return properties
        for tool in tools:
            root = getattr(getattr(tool, "function", tool), "parameters", None)
            if root and root.get("properties") is properties:
                return {key: _typed(root, each) for key, each in properties.items()}
        return properties

    return call
