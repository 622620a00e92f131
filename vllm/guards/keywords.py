"""Which keywords of a JSON schema a grammar back end drops without an error.

xgrammar and outlines compile each subschema by the first keyword that they recognise,
and ignore its neighbours. So we list what they read, and every other constraint counts
as dropped. guidance refuses nearly all that it cannot enforce.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]

from vllm.v1.structured_output.backend_xgrammar import STRING_SUPPORTED_FORMATS

Schema = dict[str, Any]

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LENGTHS = {"minLength", "maxLength"}
_ITEMS = {"items", "prefixItems", "unevaluatedItems"}
_ITEM_COUNTS = {"minItems", "maxItems"}
_MEMBERS = {"properties", "additionalProperties", "unevaluatedProperties"}
_MEMBER_COUNTS = {"minProperties", "maxProperties"}
_BRANCHES = {"allOf", "anyOf", "oneOf"}
_REFERENCES = {"$ref", "$dynamicRef", "$recursiveRef"}
_FOR_ANY_TYPE = {"type", "const", "enum", "not", "if"} | _BRANCHES | _REFERENCES
_BY_TYPE = {
    "integer": _BOUNDS | {"multipleOf"},
    "number": _BOUNDS | {"multipleOf"},
    "string": _LENGTHS | {"pattern", "format"},
    "array": _ITEMS | _ITEM_COUNTS | {"additionalItems", "uniqueItems", "contains"},
    "object": _MEMBERS
    | _MEMBER_COUNTS
    | {"required", "patternProperties", "propertyNames"}
    | {"dependencies", "dependentRequired", "dependentSchemas"},
    "boolean": set(),
    "null": set(),
}
_SCHEMA_MAPS = {"properties", "patternProperties"}
_SUBSCHEMAS = _ITEMS | _MEMBERS | _BRANCHES | _SCHEMA_MAPS | {"propertyNames"}
_IDLE_IF_EMPTY = {"minLength", "minItems", "minProperties", "uniqueItems", "required"}
# Checking a value against these runs no pattern and follows no reference.
_CHEAP = _BOUNDS | _LENGTHS | _ITEM_COUNTS | {"type", "enum", "multipleOf", "required"}
# Every pair of a `oneOf`'s branches is compared, so their number is limited.
_MAX_BRANCHES = 256

_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^\\\]])*\]?|\\.", re.DOTALL)
# A look-ahead, or an anchor anywhere but at the edge of an alternative.
_IGNORED_SYNTAX = re.compile(r"\(\?[=!]|[^|(:]\^|\$[^|)]")
_UNKNOWN_ESCAPE = re.compile(r"\\[AZzGhHRXQEKN]")


def _types(node: Schema) -> set[str]:
    named = node.get("type", list(_BY_TYPE))
    return {named} if isinstance(named, str) else set(named)


def _constraints(node: Schema, types: set[str]) -> set[str]:
    """The keywords of `node` that rule out some value of these types."""
    known = _FOR_ANY_TYPE.union(*(_BY_TYPE.get(name, ()) for name in types))
    idle = {
        key
        for key in known & node.keys()
        if (key in _SUBSCHEMAS | {"additionalItems"} and node[key] in (True, {}))
        or (key in _IDLE_IF_EMPTY and not node[key])
    }
    if not node.keys() & {"then", "else"}:
        idle.add("if")
    if not isinstance(node.get("items"), list):
        idle.add("additionalItems")
    return (known & node.keys()) - idle


def _is_plain(pattern: str) -> bool:
    if any(map(_UNKNOWN_ESCAPE.match, _CLASS_OR_ESCAPE.findall(pattern))):
        return False
    return not _IGNORED_SYNTAX.search(_CLASS_OR_ESCAPE.sub("x", pattern))


def _values(node: Any) -> list[Any] | None:
    if not isinstance(node, dict):
        return None
    return [node["const"]] if "const" in node else node.get("enum")


def _met_by_values(node: Schema, head: str) -> set[str]:
    values = [node[head]] if head == "const" else node[head]
    return {head} | {
        key
        for key in (_CHEAP & node.keys()) - {head}
        if all(map(Draft202012Validator({key: node[key]}).is_valid, values))
    }


class _Reader:
    """Walks one schema as one back end compiles it."""

    # The keywords that decide how a subschema is compiled, in the order in which the
    # back end looks for them.
    heads: tuple[str, ...]

    def __init__(self, root: Any) -> None:
        self._root = root

    def read_typed(self, node: Schema, kind: str) -> set[str]:
        """The keywords that it enforces on values of the type `kind`."""
        raise NotImplementedError

    def types(self, node: Schema) -> set[str]:
        """The types that it generates, or none if it generates any value at all."""
        return _types(node) if "type" in node else set()

    def _target(self, node: Any) -> Any:
        """What `node` refers to, if it does. None if that is outside the schema."""
        if not isinstance(node, dict) or "$ref" not in node:
            return node
        start, *steps = unquote(node["$ref"]).split("/")
        if start != "#":
            return None
        found = self._root
        for step in steps:
            step = step.replace("~1", "/").replace("~0", "~")
            found = found[int(step) if isinstance(found, list) else step]
        return found

    def _are_disjoint(self, first: Any, second: Any, nested: bool = False) -> bool:
        """Whether no value fits both, going by types, enums or a required member."""
        first, second = self._target(first), self._target(second)
        if not (isinstance(first, dict) and isinstance(second, dict)):
            return False
        ours, theirs = _values(first), _values(second)
        if ours is not None and theirs is not None:
            return not any(value in theirs for value in ours)
        kinds = [
            {"number" if name == "integer" else name for name in _types(node)}
            for node in (first, second)
        ]
        shared = kinds[0] & kinds[1]
        if nested or shared != {"object"}:
            return not shared
        left, right = first.get("properties", {}), second.get("properties", {})
        return any(
            self._are_disjoint(left.get(name), right.get(name), nested=True)
            for name in set(first.get("required", ())) & set(second.get("required", ()))
        )

    def _read_head(self, node: Schema, head: str) -> set[str]:
        if head in ("const", "enum"):
            return _met_by_values(node, head)
        branches = [node] if head == "$ref" else node[head]
        targets = [self._target(branch) for branch in branches]
        if None in targets or (head == "allOf" and len(targets) > 1):
            return set()
        # `oneOf` is compiled as `anyOf`, which is the same only if no branches overlap.
        if head == "oneOf" and (
            len(targets) > _MAX_BRANCHES
            or not all(self._are_disjoint(*two) for two in combinations(targets, 2))
        ):
            return set()
        is_typed = all(
            isinstance(target, dict) and _types(target) <= _types(node)
            for target in targets
        )
        return {head, "type"} if is_typed else {head}

    def _dropped_here(self, node: Schema) -> set[str]:
        if head := next((key for key in self.heads if key in node), None):
            return _constraints(node, _types(node)) - self._read_head(node, head)
        if not (types := self.types(node)):
            return _constraints(node, _types(node))
        return {
            key
            for kind in types
            for key in _constraints(node, {kind}) - self.read_typed(node, kind)
        } - {"type"}

    def dropped(self) -> Iterator[str]:
        pending = [self._root]
        seen: dict[int, Schema] = {}
        while pending:
            node = pending.pop()
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen[id(node)] = node
            # A back end may pass over a malformed part that it does not compile.
            with suppress(Exception):
                yield from self._dropped_here(node)
                pending.extend(self._children(node))

    def _children(self, node: Schema) -> Iterator[Any]:
        yield self._target(node)
        for key in _SUBSCHEMAS & _constraints(node, _types(node)):
            value = node[key]
            if key in _SCHEMA_MAPS:
                yield from value.values()
            elif key == "propertyNames" and isinstance(value, dict):
                yield {"type": "string"} | value
            else:
                yield from value if isinstance(value, list) else [value]


class _Xgrammar(_Reader):
    heads = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")

    def types(self, node: Schema) -> set[str]:
        if "type" in node:
            return _types(node)
        if node.keys() & _MEMBERS:
            return {"object"}
        return {"array"} if node.keys() & _ITEMS else set()

    def read_typed(self, node: Schema, kind: str) -> set[str]:
        if kind == "string":
            if node.get("format") in STRING_SUPPORTED_FORMATS:
                return {"format"}
            if "pattern" in node:
                return {"pattern"} if _is_plain(node["pattern"]) else set()
            return _LENGTHS
        if kind == "array":
            return _ITEMS | _ITEM_COUNTS
        if kind == "object":
            return self._read_object(node)
        if kind == "integer" and self._lists_multiples(node):
            return _BOUNDS | {"multipleOf"}
        return _BOUNDS

    @staticmethod
    def _lists_multiples(node: Schema) -> bool:
        bounds = {key: node[key] for key in _BOUNDS & node.keys()}
        lows = [value for key, value in bounds.items() if "minimum" in key.lower()]
        highs = [value for key, value in bounds.items() if "maximum" in key.lower()]
        is_narrow = bool(lows and highs) and min(highs) - max(lows) < 10_000
        return node.get("multipleOf") in range(1, 1025) and (is_narrow or not bounds)

    @staticmethod
    def _read_object(node: Schema) -> set[str]:
        named = node.get("properties", {})
        patterns = node.get("patternProperties", {})
        others = node.get(
            "additionalProperties", node.get("unevaluatedProperties", False)
        )
        read = _MEMBERS | {"maxProperties"}
        if set(node.get("required", ())) <= named.keys():
            read.add("required")
        # xgrammar holds a key to one rule only, and lets an unnamed key repeat.
        has_free_keys = others is not False or patterns or "propertyNames" in node
        if not has_free_keys or node.get("minProperties") == 1:
            read.add("minProperties")
        if not named and len(patterns) == 1 and all(map(_is_plain, patterns)):
            read.add("patternProperties")
        if not named and not patterns:
            read.add("propertyNames")
        if "propertyNames" in node and others is False and not (named or patterns):
            read -= _MEMBERS
        return read


class _Outlines(_Reader):
    heads = ("allOf", "anyOf", "oneOf", "enum", "const", "$ref")

    def _dropped_here(self, node: Schema) -> set[str]:
        if "properties" in node:
            read = {"type"} | _MEMBERS
            if set(node.get("required", ())) <= node["properties"].keys():
                read.add("required")
            return _constraints(node, {"object"}) - read
        return super()._dropped_here(node)

    def read_typed(self, node: Schema, kind: str) -> set[str]:
        if kind == "string":
            if node.keys() & _LENGTHS:
                return _LENGTHS
            if "pattern" in node:
                return {"pattern"} if _is_plain(node["pattern"]) else set()
            return {"format"}
        if kind == "array":
            return _ITEMS if "prefixItems" in node else {"items"} | _ITEM_COUNTS
        return {"additionalProperties"}


class _Guidance(_Reader):
    def _dropped_here(self, node: Schema) -> set[str]:
        dropped = set()
        if {"lenient", "coerce_one_of"} & {
            option for option, is_on in node.get("x-guidance", {}).items() if is_on
        }:
            dropped.add("x-guidance")
        # A key that the schema does not name may be repeated.
        if node.get("minProperties", 0) > len(node.get("required", ())) + 1:
            dropped.add("minProperties")
        return dropped


_READERS = {"xgrammar": _Xgrammar, "outlines": _Outlines, "guidance": _Guidance}


def dropped(schema: Any, backend: str) -> set[str]:
    """The keywords that an answer may break. In doubt, a keyword is named."""
    return set(_READERS[backend](schema).dropped())
