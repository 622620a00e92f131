"""A key that the API does not define changes nothing, on any route."""

import re

import pytest

from tests.guards import swaps
from tests.replay import network
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.fork.unknown_keys import REPLAY_FIELDS
from vllm.replay.service.serving import PlannedRequest
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

# Private state, the arguments of pydantic's methods, and the methods themselves.
INNER_NAMES = {
    *PlannedRequest.__private_attributes__,
    *(name for name in SamplingParams.__struct_fields__ if name.startswith("_")),
    *("cls", "self", "_fields_set", "__dict__", "model_config", "limit", "chat_plan"),
}
# Upstream reads these from any request that has them.
OTHER_ROUTES_FIELDS = {
    "media_io_kwargs": {"image": {"x": 1}},
    "mm_processor_kwargs": {"x": 1},
    "kv_transfer_params": {"prompt_token_ids": [5, 6, 7]},
    "chat_template": "x",
}
# These are defined to take no other key, whatever its name.
STRICT = ("/sample", "/v1/decisions", "/v1/systemone")
VALUES = [[5, 6, 7], [2**40], True]
_VARYING = re.compile(
    r'"(id|request_id|created|created_at|completed_at|item_id)": ?("[^"]*"|\d+)'
)


def result(server, route, body):
    reply = server.post(route, body)
    return reply.status_code, _VARYING.sub("", reply.text)


@pytest.mark.parametrize("value", VALUES, ids=str)
def test_inner_names_change_no_chat_and_no_replay(served, value):
    chat = network.chat(served)
    for body in (chat, chat | network.enforce([9, 8]) | {"audit": True}):
        for route in (network.CHAT, "/invocations"):
            expected = result(served, route, body)
            assert expected[0] == 200
            keyed = body | dict.fromkeys(INNER_NAMES, value)
            assert result(served, route, keyed) == expected


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 3, "temperature": 0}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3, "temperature": 0}),
        ("/tokenize", {"prompt": "Hi"}),
        ("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/detokenize", {"tokens": [9]}),
    ],
)
def test_another_routes_field_changes_nothing(served, route, body):
    spec = served.get("/openapi.json").json()
    schema = spec["paths"][route]["post"]["requestBody"]["content"]["application/json"]
    models = [
        spec["components"]["schemas"][name]
        for name in re.findall(r"schemas/([\w-]+)", str(schema))
    ]
    [model] = [each for each in models if body.keys() <= each["properties"].keys()]
    extra = {
        k: v for k, v in OTHER_ROUTES_FIELDS.items() if k not in model["properties"]
    }
    extra |= dict.fromkeys(INNER_NAMES, VALUES[0])
    expected = result(served, route, body)
    assert expected[0] == 200
    assert result(served, route, body | extra) == expected


def test_inner_names_get_no_request_refused(served):
    for route, body in swaps.BODIES:
        body = {"model": served.model} | body
        status = served.post(route, body).status_code
        keyed = body | dict.fromkeys(INNER_NAMES, VALUES[1])
        if "sampling_params" in body:
            inner = dict.fromkeys(INNER_NAMES, VALUES[1])
            keyed["sampling_params"] = body["sampling_params"] | inner
        reply = served.post(route, keyed)
        assert reply.status_code == (400 if route in STRICT else status), route


def test_a_client_cannot_choose_a_grammars_back_end():
    outputs = {"choice": ["a"], "_backend": "guidance", "_backend_was_auto": True}
    request = ChatCompletionRequest(messages=[], structured_outputs=outputs)
    assert request.structured_outputs == StructuredOutputsParams(choice=["a"])


def test_chat_keeps_just_the_fields_that_a_replay_adds():
    added = PlannedRequest.model_fields.keys() - ChatCompletionRequest.model_fields
    assert added == set(REPLAY_FIELDS)
    request = ChatCompletionRequest(messages=[], other=1, **dict.fromkeys(added, 1))
    assert request.model_extra.keys() == added
    assert "other" not in request.model_fields_set
