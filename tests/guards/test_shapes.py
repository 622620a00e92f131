"""A field of the wrong JSON type gets a 400 that names it, on every inference route."""

import json
import random
import re

import pytest

from tests.guards import swaps
from vllm.fork import paths

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
# Upstream's words for a value of the right type that leaves nothing to do or to obey.
OF_THE_RIGHT_TYPE = re.compile(
    "prompt cannot be empty|empty conversation|cannot be an empty list"
    "|none are specified|untrusted chat template|Missing 'type' field"
    "|--tool-call-parser|Grammar error"
)


def tool_result(part):
    block = {"type": "tool_result", "tool_use_id": "1", "content": [part]}
    return HI | {"model": "m", "messages": [{"role": "user", "content": [block]}]}


@pytest.fixture(scope="module")
def spec(served):
    return served.get("/openapi.json").json()


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (CHAT, HI | {"structured_outputs": '{"choice": ["a"]}'}, "structured_outputs"),
        (
            CHAT,
            HI
            | {
                "tools": [{"type": "function", "name": "f"}],
                "tool_choice": {"type": "function", "function": {"name": "f"}},
            },
            "tools",
        ),
        (CHAT, {"messages": 5}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [5]}]}, "messages"),
        ("/v1/messages", tool_result({"type": "image", "source": "x"}), "messages"),
        ("/v1/messages", tool_result({"type": "text", "text": None}), "messages"),
        ("/invocations", HI | {"structured_outputs": [1]}, "structured_outputs"),
        *(
            (route, body, "features")
            for route, body in swaps.BODIES
            if "features" in body
        ),
    ],
)
def test_the_error_names_the_field(served, route, body, field):
    reply = served.post(route, body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_every_inference_route_has_a_body(spec):
    posts = [
        {"type": "http", "method": "POST", "path": path}
        for path, methods in spec["paths"].items()
        if "post" in methods
    ]
    routes = {scope["path"] for scope in posts if paths.is_upstream_inference(scope)}
    assert routes <= {route for route, _ in swaps.BODIES}


def check(server, cases):
    faults, statuses = [], set()
    for route, body, path, value in cases:
        body = swaps.swapped({"model": server.model} | body, path, value)
        reply = server.post(route, body)
        status, text = reply.status_code, reply.text
        if event := re.search(r'^data: (\{"error".*)', text, re.MULTILINE):
            status = json.loads(event[1])["error"]["code"]
        statuses.add(status)
        said = re.sub(r'"(type|message)":', "", text)
        names = {key for key in path if isinstance(key, str)} | body.keys() & {
            "features"
        }
        is_named = any(name in said for name in names) or OF_THE_RIGHT_TYPE.search(text)
        # 501 is a route that this model lacks, once the body has been parsed.
        if (status >= 500 and status != 501) or (status == 400 and not is_named):
            faults.append((route, path, value, text[:200]))
    assert not faults, "\n".join(map(str, faults))
    assert statuses >= {200, 400}


def test_some_fields_swapped_for_another_type(served, spec):
    check(served, random.Random(0).sample(list(swaps.swaps(spec)), 250))


@pytest.mark.slow
def test_every_field_swapped_for_every_type(served, spec):
    check(served, swaps.swaps(spec))
