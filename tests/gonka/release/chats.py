"""Seeded chat requests: mostly sound, with the oddities that real clients send."""

import random

from tests.gonka.release.models import CONTEXT
from tests.guards import swaps

BILLING = "x-anthropic-billing-header: cc_version=1;"
TEXTS = [
    "Name a river.",
    "",
    " \n",
    "Loire\n\nRhône",
    "<think>Hm.</think> Yes",
    BILLING,
    BILLING + "\nBe brief.",
]
_WORD = {"type": "string"}
VALUES = [
    _WORD,
    {"type": "integer", "minimum": 3},
    {"enum": ["up", 2]},
    {"type": "string", "pattern": "^(?!a)[ab]$"},
    {"type": "string", "format": "phone"},
    {"type": "integer", "multipleOf": 7},
    {"type": ["integer", "null"], "multipleOf": 7},
    {"type": "array", "items": _WORD, "uniqueItems": True},
    {"type": ["array", "null"], "items": _WORD, "uniqueItems": True},
    {"type": "array", "items": [_WORD, _WORD]},
    {"allOf": [_WORD, {"maxLength": 2}]},
    {
        "type": "object",
        "propertyNames": {"pattern": "a"},
        "additionalProperties": _WORD,
    },
    {"type": "object", "patternProperties": {"^a": _WORD, "^b": _WORD}},
    {"type": "nonsense"},
]
_TAG = {
    "type": "structural_tag",
    "triggers": ["<think>"],
    "structures": [{"begin": "<think>", "schema": _WORD, "end": "!"}],
}
# Each is added to a few requests.
ODDITIES = {
    "parallel_tool_calls": [False, False, True, None],
    "reasoning_effort": ["none", "none", "minimal", "low", "medium", "high", "max"],
    "include_reasoning": [False],
    "chat_template_kwargs": [
        {"thinking": False},
        {"enable_thinking": False},
        {"enable_thinking": True, "drop_thinking": False, "clear_thinking": True},
        {"thinking": None, "reasoning_effort": "low"},
        {"tokenize": False, "padding": False, "max_length": 3},
    ],
    "max_tokens": [5, 5, CONTEXT - 300, CONTEXT, CONTEXT + 1],
    "temperature": [0, 1e-7, 1e-3, 0.7],
    "n": [2, None],
}
RARITIES = {
    "max_completion_tokens": [7, CONTEXT - 300, 0],
    "truncate_prompt_tokens": [-1, 40, CONTEXT],
    "add_generation_prompt": [False],
    "continue_final_message": [True],
    "min_tokens": [2],
    "logit_bias": [{"5": 2}],
    "logprob_token_ids": [list(range(200))],
    "add_special_tokens": [True],
    "documents": [[{"title": "a", "text": "b"}]],
    "presence_penalty": [None, 1],
    "skip_special_tokens": [None, True, False],
    "bad_words": [None, ["a"] * 200],
    "stop_token_ids": [None, list(range(200))],
    "stop": ["a", list("abcde")],
    "watermarking": [None, False],
    "priority": [2**40, 2**63],
    "top_logprobs": [False],
    "seed": [-1, 2**63 - 1],
    "mm_processor_kwargs": [{"fps": 1}],
    "media_io_kwargs": [{"video": {"fps": 1}}],
    "mm_payload": ["other"],
    "return_weight_versions": ["maybe"],
}


def _content(rng):
    if rng.random() < 0.5:
        return rng.choice(TEXTS)
    kinds = ["text"] * 8 + ["input_text", "output_text", "refusal", "thinking", None]
    parts = []
    for kind in rng.choices(kinds, k=rng.randrange(4)):
        key = kind if kind in ("refusal", "thinking") else "text"
        text = rng.choice(TEXTS)
        parts.append({"type": kind, key: text} if kind else text)
    return parts


def _schema(rng):
    values = [rng.choice(VALUES[:3] if rng.random() < 0.6 else VALUES) for _ in "ab"]
    properties = dict(zip("ab", values, strict=True))
    return {"type": "object", "properties": properties, "required": ["a"]}


def _tool(rng, name):
    function = {"name": name, "description": "Looks it up."}
    if rng.random() < 0.9:
        function["parameters"] = _schema(rng)
    function |= rng.choice([{}, {}, {"strict": True}, {"strict": False}])
    return {"type": "function", "function": function}


def _message(rng, role):
    message = {"role": role, "content": _content(rng)}
    if role == "tool":
        message["tool_call_id"] = rng.choice("12")
        if rng.random() < 0.2:
            message["content"] = [{"type": "tool_reference", "name": "tide"}]
    elif role == "assistant":
        arguments = rng.choice(['{"a": "x", "b": [1]}', "", "[1]", "{"])
        calls = [
            {
                "id": i,
                "type": "function",
                "function": {"name": "tide", "arguments": arguments},
            }
            for i in "21"
        ]
        extras = [
            {"tool_calls": calls},
            {"tool_calls": []},
            {"content": None},
            {"refusal": "No."},
            {"reasoning": "Hm."},
            {"reasoning_content": "So."},
        ]
        for extra in rng.sample(extras, rng.randrange(4)):
            message |= extra
    elif rng.random() < 0.1:
        message |= rng.choice([{"name": "Ann"}, {"task": "query"}])
    return message


def _chat(rng):
    roles = rng.choices(["system", "developer"], [4, 1], k=rng.choice([0, 1, 1, 2]))
    others = ["user", "assistant", "tool", "system", "latest_reminder"]
    roles += rng.choices(others, [8, 8, 4, 1, 1], k=rng.randrange(4))
    roles += ["user"] * (not roles or rng.random() < 0.8)
    body = {"messages": [_message(rng, role) for role in roles]}

    if rng.random() < 0.6:
        names = ["tide", "moon"][: rng.choice([0] + [1, 2] * 10)]
        body["tools"] = [_tool(rng, name) for name in names]
    if rng.random() < (0.7 if "tools" in body else 0.15):
        named = {"type": "function", "function": {"name": "tide"}}
        body["tool_choice"] = rng.choice(
            ["auto", "auto", "none", "required", named, None]
        )
    if rng.random() < 0.4:
        json_schema = {"name": "answer", "schema": _schema(rng)}
        body |= rng.choice(
            [{"response_format": {"type": "json_schema", "json_schema": json_schema}}]
            * 5
            + [
                {"response_format": {"type": "json_object"}},
                {"response_format": {"type": "text"}},
                {"response_format": _TAG},
                {"structured_outputs": {"json": rng.choice(VALUES)}},
                {"structured_outputs": {"regex": "<.{2,30}"}},
                {"structured_outputs": {"choice": ["up", "<|user|>"]}},
                {"structured_outputs": {"grammar": 'root ::= "a" [^b]+'}},
                {"structured_outputs": {"grammar": 'start: "a" | "b" start'}},
            ]
        )
    for fields, chance in ((ODDITIES, 0.17), (RARITIES, 0.02)):
        for field, values in fields.items():
            if rng.random() < chance:
                body[field] = rng.choice(values)
    return body


def misfits(fields):
    """Requests in which one of `fields`, or of a message or tool, has another type."""
    bodies = [body for route, body in swaps.BODIES if route == "/v1/chat/completions"]
    paths = [(body, path) for body in bodies for path in swaps.paths(body)]
    paths += [({"messages": [{"role": "user", "content": "Hi"}]}, (f,)) for f in fields]
    return [
        swaps.swapped(body | {"stream": False, "stream_options": None}, path, value)
        for body, path in paths
        if not path[0].startswith("stream")
        for value in swaps.VALUES
    ]


def chats(seed, count):
    rng = random.Random(seed)
    return [_chat(rng) for _ in range(count)]
