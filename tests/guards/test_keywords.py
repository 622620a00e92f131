"""What each real back end lets through, against what the guards say that it drops."""

import json
import random
import re
from functools import cache

import llguidance
import pytest
import xgrammar
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker
from outlines_core import json_schema as outlines

from vllm.guards import keywords

INT, WORD = {"type": "integer"}, {"type": "string"}
VALUES = [
    *(None, True, -7, 0, 1, 2, 3, 4, 6, 100, 0.5, 2.5),
    *("", "a", "b", "A", "ab", "ba", "aaaa", "2026-01-02", "(", "Aa"),
    *([], [1], [1, 1], [1, 2], [7], ["a"], [1, "a"], ["a", 1], [1, 2, 3], [[]]),
    *(
        {},
        {"a": 1},
        {"a": "x"},
        {"b": 1},
        {"b": "x"},
        {"ab": 1},
        {"ab": "x"},
        {"long": 1},
    ),
    *(
        {"a": 1, "b": 1},
        {"a": 1, "b": "x"},
        {"a": "x", "b": 1},
        {"a": 1, "b": 1, "c": 1},
    ),
]
TEXTS = [json.dumps(value, separators=(",", ":")) for value in VALUES]
TEXTS += ['{"a":1,"a":1}', '{"a":1,"a":"x"}']
# Every assertion and applicator of drafts 7 and 2020-12, by the type that it is for.
KEYWORDS = {
    None: {
        "const": [1, "a"],
        "enum": [[1, "a", None], [1, 2], ["a", "ab"]],
        "not": [{"const": 1}, WORD],
        "if": [INT],
        "then": [{"minimum": 3}],
        "else": [WORD],
        "allOf": [[INT], [INT, {"minimum": 3}]],
        "anyOf": [[INT, WORD], [{"required": ["a"]}, {"required": ["b"]}]],
        "oneOf": [[INT, WORD], [INT, {"type": "number"}], [{"const": 1}, {"const": 2}]],
        "$ref": ["#/$defs/int", "#/$defs/odd"],
        "$dynamicRef": ["#/$defs/int"],
    },
    "integer": {
        "minimum": [0, 3],
        "maximum": [4],
        "exclusiveMinimum": [1],
        "exclusiveMaximum": [6],
        "multipleOf": [2, 1.5],
    },
    "string": {
        "minLength": [0, 2],
        "maxLength": [1, 3],
        "pattern": [
            "^a+$",
            "^(?!a)[ab]$",
            "^(?=b)[ab]",
            "a$b",
            r"\Aa",
            "^a$|^b$",
            "[^(]",
        ],
        "format": ["date", "regex"],
    },
    "array": {
        "items": [INT, False],
        "prefixItems": [[INT], [INT, WORD]],
        "unevaluatedItems": [INT, False],
        "minItems": [1, 2],
        "maxItems": [1, 2],
        "uniqueItems": [True, False],
        "contains": [{"const": 7}],
        "minContains": [2],
        "maxContains": [1],
    },
    "object": {
        "properties": [{"a": INT}, {"a": INT, "b": WORD}, {"a": {"not": INT}}],
        "patternProperties": [
            {"^a": INT},
            {"^a.*": INT, ".*b$": WORD},
            {"^(?!a).": INT},
        ],
        "additionalProperties": [True, False, INT],
        "unevaluatedProperties": [False, INT],
        "propertyNames": [{"maxLength": 1}, {"pattern": "^(?!a).$"}],
        "required": [["a"], ["b"]],
        "minProperties": [1, 2],
        "maxProperties": [1],
        "dependentRequired": [{"a": ["b"]}],
        "dependentSchemas": [{"a": {"required": ["b"]}}],
        "dependencies": [{"a": ["b"]}],
    },
}
KEYWORDS["number"] = KEYWORDS["integer"]
DEFS = {"$defs": {"int": INT, "odd": {"type": "integer", "not": {"multipleOf": 2}}}}


def schemas(count):
    rng = random.Random(0)
    for _ in range(count):
        kind = rng.choice(["integer", "number", "string", "array"] + ["object"] * 3)
        options = KEYWORDS[kind] | (KEYWORDS[None] if rng.random() < 0.3 else {})
        chosen = rng.sample(sorted(options), rng.randint(1, 3))
        typed = rng.choice([{"type": kind}] * 6 + [{"type": [kind, "null"]}, {}])
        yield typed | {key: rng.choice(options[key]) for key in chosen} | DEFS


@cache
def _compiler():
    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)


@cache
def _bytes():
    return llguidance.LLTokenizer("byte")


def _xgrammar(schema):
    grammar = _compiler().compile_json_schema(json.dumps(schema))

    def accepts(text):
        matcher = xgrammar.GrammarMatcher(grammar, terminate_without_stop_token=True)
        return matcher.accept_string(text) and matcher.is_terminated()

    return accepts


def _guidance(schema):
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema)
    start = llguidance.LLMatcher(_bytes(), grammar, log_level=0)
    if start.is_error():
        raise ValueError(start.get_error())

    def accepts(text):
        tokens = [*text.encode(), _bytes().eos_token]
        return start.validate_tokens(tokens) == len(tokens)

    return accepts


def _outlines(schema):
    return re.compile(outlines.build_regex_from_schema(json.dumps(schema))).fullmatch


BACKENDS = {"xgrammar": _xgrammar, "guidance": _guidance, "outlines": _outlines}


def forbidden_but_accepted(schema, backend):
    """None if the back end refuses the schema."""
    try:
        accepts = BACKENDS[backend](schema)
    except (RuntimeError, ValueError, TypeError, re.error):
        return None
    checks = [Draft202012Validator(schema, format_checker=FormatChecker())]
    checks.append(Draft7Validator({"dependencies": schema.get("dependencies", {})}))
    return [
        text
        for text in TEXTS
        if accepts(text)
        and not all(check.is_valid(json.loads(text)) for check in checks)
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_schema_is_broken_in_silence(backend):
    silent, num_sound = [], 0
    for schema in schemas(1000):
        if not keywords.dropped(schema, backend):
            broken = forbidden_but_accepted(schema, backend)
            num_sound += broken == []
            if broken:
                silent.append(
                    ({k: v for k, v in schema.items() if k != "$defs"}, broken)
                )
    assert not silent
    assert num_sound > 100


@pytest.mark.parametrize(
    ("backend", "schema", "keyword"),
    [
        ("xgrammar", WORD | {"pattern": "^(?!a)[ab]$"}, "pattern"),
        ("xgrammar", INT | {"not": {"const": 1}}, "not"),
        (
            "xgrammar",
            {"type": "array", "items": INT, "uniqueItems": True},
            "uniqueItems",
        ),
        ("xgrammar", {"oneOf": [INT, {"type": "number"}]}, "oneOf"),
        ("xgrammar", {"$ref": "#/$defs/int", "minimum": 3} | DEFS, "minimum"),
        ("xgrammar", {"$ref": "#/$defs/odd"} | DEFS, "not"),
        ("xgrammar", {"properties": {"a": INT}, "required": ["b"]}, "required"),
        ("xgrammar", {"enum": [1, "a"], "type": "string"}, "type"),
        ("outlines", INT | {"maximum": 4}, "maximum"),
        ("guidance", {"not": INT, "x-guidance": {"lenient": True}}, "x-guidance"),
    ],
)
def test_names_the_keyword_that_an_answer_can_break(backend, schema, keyword):
    assert forbidden_but_accepted(schema, backend)
    assert keywords.dropped(schema, backend) == {keyword}


def test_a_schema_as_clients_write_them_has_nothing_to_report():
    def pet(kind):
        properties = {"kind": WORD | {"const": kind}, "not": INT | {"minimum": 0}}
        return {"type": "object", "properties": properties, "required": ["kind"]}

    schema = {
        "$defs": {"cat": pet("cat"), "dog": pet("dog"), "unused": {"not": INT}},
        "type": "object",
        "title": "Owner",
        "properties": {
            "pet": {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]},
            "friend": {"anyOf": [{"$ref": "#"}, {"type": "null"}], "default": None},
            "size": {"type": "string", "enum": ["S", "M"], "description": "(?!"},
            "code": WORD | {"pattern": r"^[^$(?=]+\$$"},
            "born": {"type": ["string", "null"], "format": "date"},
            "age": INT | {"format": "int32", "examples": [{"not": 1}]},
            "tags": {
                "type": "array",
                "items": WORD,
                "uniqueItems": False,
                "maxItems": 3,
            },
        },
        "required": ["pet"],
        "additionalProperties": False,
    }
    assert keywords.dropped(schema, "xgrammar") == set()
