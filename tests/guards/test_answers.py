"""An answer that breaks its JSON schema is an error, on every route."""

import json

import pytest

from tests.guards.test_schemas import HI, WORD
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.guards.conformance import breach
from vllm.tool_parsers.utils import extract_types_from_schema, find_tool_properties

IMPOSSIBLE = {"const": 1, "not": {"const": 1}}
TAB = 197


def requests_for(schema):
    outputs = {"structured_outputs": {"json": schema}, "max_tokens": 20}
    form = {"format": {"type": "json_schema", "schema": schema}}
    return {
        "/v1/chat/completions": {"messages": HI, "n": 2} | outputs,
        "/v1/completions": {"prompt": "Hi"} | outputs,
        "/invocations": {"prompt": "Hi"} | outputs,
        "/v1/responses": {
            "input": "Hi",
            "text": {"format": form["format"] | {"name": "n"}},
        },
        "/v1/messages": {"messages": HI, "max_tokens": 20, "output_config": form},
        "/inference/v1/generate": {"token_ids": [5], "sampling_params": outputs},
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", requests_for({}))
def test_a_wrong_answer_is_an_error_that_names_the_keyword(served, route, stream):
    common = {"model": served.model, "stream": stream}
    wrong = served.post(route, requests_for(IMPOSSIBLE)[route] | common)
    assert wrong.status_code == (200 if stream else 400)
    assert "The answer breaks the keyword not at $" in wrong.text
    for ending in ('"stop"', "response.completed", "end_turn"):
        assert ending not in wrong.text

    right = served.post(route, requests_for(IMPOSSIBLE | {"not": WORD})[route] | common)
    assert right.status_code == 200
    assert "breaks" not in right.text
    assert any(end in right.text for end in ('"stop"', '"completed"', "end_turn"))


def test_a_raw_control_character_is_an_error(served):
    body = {
        "prompt": "x",
        "max_tokens": 40,
        "temperature": 0,
        "logit_bias": {TAB: 100},
        "structured_outputs": {"json": WORD | {"minLength": 1, "maxLength": 2}},
    }
    reply = served.post("/v1/completions", body)
    assert reply.status_code == 400
    assert "not valid JSON" in reply.text
    assert "maxLength or minLength" in reply.text


@pytest.mark.parametrize("cut", [{"max_tokens": 2}, {"stop": ["b"]}], ids=str)
def test_an_answer_that_the_caller_cuts_short_is_served(served, cut):
    body = {"prompt": "x", "structured_outputs": {"json": {"const": "abc"}}}
    assert served.ok("/v1/completions", body | cut)["choices"][0]["text"] == '"a'


def test_a_replay_of_a_wrong_answer_is_served(served):
    body = {"messages": HI, "structured_outputs": {"json": IMPOSSIBLE}}
    reply = served.ok("/v1/chat/completions", body | {"enforced_str": "1"})
    assert reply["choices"][0]["message"]["content"] == "1"


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"multipleOf": 0.01}, 0.07, 0.075),
        ({"pattern": r"^\p{Lu}(?!a)"}, "Éb", "Éa"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"uniqueItems": True}, [1, 2], [1, 1]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
    ],
    ids=json.dumps,
)
def test_keywords_are_read_as_a_schemas_author_means_them(schema, right, wrong):
    assert breach([schema], right) is None
    assert f"keyword {next(iter(schema))} at $" in breach([schema], wrong)


def test_a_reference_is_never_fetched(tmp_path):
    (other := tmp_path / "other.json").write_text("false")
    assert breach([{"$ref": other.as_uri()}], 1) is None


@pytest.mark.parametrize(
    ("value", "types"),
    [
        ({"const": 3}, {"integer"}),
        ({"$ref": "#/$defs/loop"}, {"null", "object"}),
        ({"anyOf": [{"$ref": "#"}, {"type": "array"}]}, {"array", "object"}),
        ({"$ref": "#/$defs/absent"}, {"string"}),
    ],
)
def test_a_parser_sees_an_arguments_type_through_references(value, types):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#"}, {"type": "null"}]}
    properties = {"one": value, "many": {"type": "array", "items": value}}
    parameters = {"type": "object", "properties": properties, "$defs": {"loop": loop}}
    tool = ChatCompletionToolsParam(function={"name": "f", "parameters": parameters})
    found = find_tool_properties([tool], "f")
    for schema in (found["one"], found["many"]["items"]):
        assert set(extract_types_from_schema(schema)) == types
