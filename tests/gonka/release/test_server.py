"""A live server under the profile, with a tool parser and --strict-schemas."""

import json

import pytest

from tests.replay.network import (
    CHAT,
    EOS,
    answer,
    chat,
    enforce,
    joined,
    open_stream,
    positions,
    top,
)
from tests.support.server import ONE_PROCESS, Server

pytestmark = pytest.mark.slow

CONTEXT = 1024
WORD = {"type": "string"}


@pytest.fixture(scope="module")
def node(tiny_model):
    flags = "--enable-auto-tool-choice --tool-call-parser=hermes --strict-schemas"
    env = ONE_PROCESS | {"VLLM_POC_PROFILE": "gonka"}
    with Server(
        tiny_model("qwen3"), *flags.split(), "--enable-scale-out", env=env
    ) as node:
        yield node


def count(node, status):
    return node.metric("vllm:replays_total", status=str(status))


def calling(value):
    parameters = {"type": "object", "properties": {"value": value}}
    function = {"name": "plot", "strict": True, "parameters": parameters}
    return {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
    }


def test_every_route_that_shows_the_prompt_keeps_the_billing_header(node):
    text = "x-anthropic-billing-header: 1\nBe brief."
    body = {"messages": [{"role": "system", "content": text}], "max_tokens": 1}
    assert node.ok(CHAT, body)["usage"]["prompt_tokens"] == len(text)
    assert node.ok("/tokenize", body)["count"] == len(text)
    assert len(node.ok(f"{CHAT}/render", body)["token_ids"]) == len(text)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": []},
        {"tool_choice": "auto"},
        {"max_tokens": CONTEXT},
        {"n": 2, "temperature": 0},
    ],
    ids=",".join,
)
def test_refuses_what_the_release_refuses(node, fields):
    assert node.post(CHAT, chat(node, **fields)).status_code == 400


def test_takes_any_number_of_stop_ids(node):
    assert answer(node, chat(node, stop_token_ids=list(range(256))))["stop_reason"]


def test_a_replay_that_fits_runs_whatever_its_max_tokens(node):
    body = chat(node, "a" * (CONTEXT - 2), max_tokens=10**6) | enforce([9, 8])
    assert answer(node, body)["token_ids"] == [9, 8]


def test_a_replay_is_truncated_as_the_executors_prompt_was(node):
    body = chat(node, "a" * 50, max_tokens=CONTEXT - 20, truncate_prompt_tokens=-1)
    assert node.ok(CHAT, body | enforce([9]))["usage"]["prompt_tokens"] == 20


@pytest.mark.parametrize("stream", [False, True])
def test_nothing_about_this_node_convicts(node, stream):
    before = count(node, 503)
    body = chat(node, stream=stream)
    assert node.post(CHAT, body | {"model": "other"}).status_code == 404
    reply = node.post(CHAT, body | {"model": "other"} | enforce([10**6]))
    assert (reply.status_code, reply.json()["error"]["param"]) == (503, None)
    assert "other" in reply.text
    with node.mining():
        assert node.post(CHAT, body | enforce([9])).status_code == 503
    assert count(node, 503) == before + 2


def test_hiding_the_reasoning_hides_no_logprob(node):
    body = chat(node, include_reasoning=False) | enforce([9, 8])
    for choice in answer(node, body), joined(open_stream(node, body)):
        assert choice["token_ids"] == [9, 8, EOS]
        assert [len(top(position)) for position in positions(choice)] == [5] * 3


def test_a_streamed_replay_ends_with_its_usage(node):
    body = chat(node, stream=True, stream_options={"include_usage": True})
    *_, usage, done = node.post(CHAT, body | enforce([9])).text.split("data: ")
    assert json.loads(usage)["usage"]["completion_tokens"] == 2
    assert done.strip() == "[DONE]"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"structured_outputs": {"json": WORD | {"pattern": "^(?!a)[ab]$"}}},
            "pattern",
        ),
        (calling({"type": "array", "items": WORD, "uniqueItems": True}), "uniqueItems"),
        (calling({"type": "array", "items": [WORD, WORD]}), "tool 'plot'"),
    ],
)
def test_a_schema_that_would_not_hold_is_refused(node, fields, words):
    reply = node.post(CHAT, chat(node, **fields))
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]
    assert node.post(CHAT, chat(node, **calling(WORD))).status_code == 200
