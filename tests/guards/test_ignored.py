"""A field that would change the answer is honoured or refused, and never ignored."""

from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from tests.fork.test_registry import parse
from tests.guards.test_schemas import HI
from vllm.entrypoints.launchers.app import build_app
from vllm.guards.invocations import ADAPTER_HEADER

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ONES = {"type": "array", "items": {"const": 1}, "minItems": 4, "maxItems": 4}
MEMBER = "base@seed=7,sigma=0.01"
REPLAY = {
    "enforced_tokens": {"tokens": [{"token": "9"}]},
    "enforced_str": "a",
    "audit": True,
    "logprobs_mode": "processed_logprobs",
}


def texts(server, **outputs):
    body = {"prompt": "x", "n": 4, "seed": 1, "max_tokens": 20, "temperature": 1}
    reply = server.ok(COMPLETIONS, body | {"structured_outputs": outputs})
    return {choice["text"] for choice in reply["choices"]}


@pytest.mark.parametrize(
    "option", [{"whitespace_pattern": ""}, {"disable_any_whitespace": True}], ids=str
)
@pytest.mark.parametrize(
    "item", [{}, {"type": "number", "multipleOf": 0.5}], ids=["xgrammar", "guidance"]
)
def test_a_request_may_forbid_whitespace_for_itself(served, item, option):
    schema = ONES | {"items": ONES["items"] | item}
    assert texts(served, json=schema, **option) == {"[1,1,1,1]"}
    assert texts(served, json=schema) != {"[1,1,1,1]"}


def test_a_request_may_forbid_additional_properties(served):
    schema = {"type": "object", "properties": {}}
    schema["properties"]["a"] = {"type": "number", "multipleOf": 0.5, "const": 1}
    options = {"json": schema, "disable_any_whitespace": True}
    closed = texts(served, **options, disable_additional_properties=True)
    assert closed <= {"{}", '{"a":1}'}
    assert not texts(served, **options) <= {"{}", '{"a":1}'}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (
            {"structured_outputs": {"json": ONES, "whitespace_pattern": " ?"}},
            "whitespace_pattern",
        ),
        (
            {
                "structured_outputs": {
                    "json": {"type": "object", "patternProperties": {"a": ONES}}
                    | {"properties": {"b": {"type": "number", "multipleOf": 0.5}}},
                    "disable_any_whitespace": True,
                }
            },
            "disable_any_whitespace",
        ),
        ({"guided_json": ONES}, "guided_json"),
        ({"use_beam_search": True, "stop": ["a"]}, "stop"),
        (
            {"use_beam_search": True, "response_format": {"type": "json_object"}},
            "response_format",
        ),
        *(({field: value}, field) for field, value in REPLAY.items()),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, fields, named):
    for route in (COMPLETIONS, "/invocations"):
        reply = served.post(route, {"prompt": "x", "max_tokens": 1} | fields)
        assert reply.status_code == 400
        assert reply.json()["error"]["message"].startswith(named)


def test_a_replay_without_the_flag_names_it_and_blames_no_claim():
    client = TestClient(build_app(parse(), ("generate",)))
    client.app.state.engine_client = SimpleNamespace()
    for route in (CHAT, "/invocations"):
        for field, value in REPLAY.items():
            error = client.post(route, json={"messages": HI, field: value}).json()
            assert (error["error"]["code"], error["error"]["param"]) == (400, None)
            assert field in error["error"]["message"]
            assert "--enable-replay" in error["error"]["message"]


@pytest.mark.parametrize(
    ("route", "prompt"),
    [(COMPLETIONS, {"prompt": "hello there, friend"}), (CHAT, {"messages": HI})],
)
def test_invocations_serves_the_model_that_it_is_given(served, route, prompt):
    def result(route, model, **options):
        body = {"max_tokens": 8, "temperature": 0, "return_token_ids": True}
        reply = served.post(route, body | prompt | {"model": model}, **options)
        return (
            reply.json()["choices"][0]["token_ids"] if reply.ok else reply.status_code
        )

    names = [served.model, MEMBER, "base@seed=7,sigm=1", "absent"]
    base, member, *statuses = expected = [result(route, name) for name in names]
    assert base != member
    assert statuses == [400, 404]
    assert [result("/invocations", name) for name in names] == expected
    assert result("/invocations", None) == base
    headers = served.headers | {ADAPTER_HEADER: MEMBER}
    assert result("/invocations", "absent", headers=headers) == member
