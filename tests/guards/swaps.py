"""A sound body for each inference route, and each way to give a field another type."""

import json

VALUES = [None, True, 1, 1.5, "x", [], ["x"], [{}], {"x": 1}]

_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA}
_TEXT = {"type": "text", "text": "Hi"}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_MESSAGES = [
    {"role": "system", "content": [_TEXT]},
    {"role": "assistant", "content": "Hi", "tool_calls": [_CALL], "reasoning": "Hm"},
    {"role": "tool", "content": "Hi", "tool_call_id": "1"},
    {"role": "user", "content": [_TEXT]},
]
_HI = [{"role": "user", "content": "Hi"}]
_FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": _SCHEMA}}
_CHAT = {"messages": _MESSAGES, "max_tokens": 1, "response_format": _FORMAT}
_COMPLETION = {"prompt": "Hi", "max_tokens": 1, "structured_outputs": {"choice": ["a"]}}
_TOOLS = {
    "messages": _HI,
    "max_tokens": 1,
    "tools": [{"type": "function", "function": _FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "stream": True,
    "stream_options": {"include_usage": True},
}
_FEATURES = {
    "mm_hashes": {"image": ["h"]},
    "mm_placeholders": {"image": [{"offset": 0, "length": 1}]},
    "kwargs_data": {"image": ["AAAA"]},
}
_TOKENS = {"token_ids": [5, 6], "sampling_params": {"max_tokens": 1, "stop": ["a"]}}

BODIES = [
    ("/v1/chat/completions", _CHAT),
    ("/v1/chat/completions", _TOOLS),
    ("/v1/chat/completions/batch", _CHAT | {"messages": [_HI]}),
    ("/v1/completions", _COMPLETION),
    ("/invocations", _CHAT | {"messages": _HI, "structured_outputs": None}),
    (
        "/v1/responses",
        {
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                {
                    "type": "function_call",
                    "call_id": "1",
                    "name": "f",
                    "arguments": "{}",
                },
                {"type": "function_call_output", "call_id": "1", "output": "Hi"},
            ],
            "max_output_tokens": 1,
            "tools": [{"type": "function"} | _FUNCTION],
            "tool_choice": {"type": "function", "name": "f"},
            "text": {"format": {"type": "json_schema", "name": "n", "schema": _SCHEMA}},
            "reasoning": {"effort": "low"},
        },
    ),
    (
        "/v1/messages",
        {
            "system": [_TEXT],
            "messages": [
                {
                    "role": "assistant",
                    "content": [
                        {"type": "tool_use", "id": "1", "name": "f", "input": {}}
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "1", "content": [_TEXT]},
                        _TEXT,
                    ],
                },
            ],
            "max_tokens": 1,
            "tools": [{"name": "f", "input_schema": _SCHEMA}],
            "tool_choice": {"type": "tool", "name": "f"},
        },
    ),
    ("/inference/v1/generate", _TOKENS),
    ("/inference/v1/generate", _TOKENS | {"features": _FEATURES}),
    ("/generative_scoring", {"query": "Hi", "items": ["a"], "label_token_ids": [5, 6]}),
    (
        "/v1/decisions",
        {"input": _HI, "questions": [{"type": "predicate", "instructions": "Why?"}]},
    ),
    (
        "/v1/systemone",
        {
            "state": "Hi",
            "questions": {"q": {"type": "choice", "criteria": {"a": "A", "b": "B"}}},
        },
    ),
    (
        "/sample",
        {"prompt": {"chunks": [{"tokens": [5]}]}, "sampling_params": {"max_tokens": 1}},
    ),
    ("/tokenize", {"messages": _MESSAGES}),
]


def paths(node, path=()):
    if path:
        yield path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from paths(node[key], (*path, key))


def _declared(spec, route):
    """The top-level fields in the server's own description of the route."""
    body = spec["paths"][route]["post"].get("requestBody")
    schema = body["content"]["application/json"]["schema"] if body else {}
    for option in schema.get("anyOf", [schema]):
        if name := option.get("$ref", "").rpartition("/")[2]:
            option = spec["components"]["schemas"][name]
        yield from option.get("properties", ())


def swapped(body, path, value):
    node = body = json.loads(json.dumps(body))
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    return body


def swaps(spec):
    """(route, sound body, path of a field, value for it). `spec` is /openapi.json."""
    covered = set()
    for route, body in BODIES:
        declared = [] if route in covered else _declared(spec, route)
        covered.add(route)
        for path in dict.fromkeys([*paths(body), *((name,) for name in declared)]):
            for value in VALUES:
                yield route, body, path, value
