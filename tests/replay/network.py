"""Executes and replays chat as the network's callers do."""

import json
from contextlib import contextmanager

import numpy as np
import pytest

CHAT = "/v1/chat/completions"
EOS = 2
DIGITS = {"structured_outputs": {"regex": "[0-9]{3}"}}
MASKED = -9999.0
STEPWISE = {"replay_mode": "stepwise"}
REPLAY_FLAGS = ["--enable-replay", "--sampling-noise=philox"]
MODES = ["raw_logprobs", "processed_logprobs"]


def chat(server, prompt="Hello there", **fields):
    return {
        "model": server.model,
        "messages": [{"role": "user", "content": prompt}],
        "logprobs": True,
        "top_logprobs": 5,
        "return_token_ids": True,
        "seed": 7,
        "temperature": 0.7,
        "max_tokens": 4,
    } | fields


def answer(server, body):
    (choice,) = server.ok(CHAT, body)["choices"]
    return choice


def open_stream(server, body):
    """Returns the events once the server has the request, without waiting for any."""
    reply = server.post(CHAT, body | {"stream": True}, stream=True)
    assert reply.status_code == 200, reply.text
    lines = reply.iter_lines(chunk_size=None)
    return (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


def joined(events):
    chunks = [event["choices"][0] for event in events]
    text = "".join(chunk["delta"].get("content") or "" for chunk in chunks)
    chunks = chunks[1:]  # The first has only the role.
    return chunks[-1] | {
        "message": {"content": text},
        "token_ids": [i for chunk in chunks for i in chunk["token_ids"]],
        "logprobs": {"content": [p for chunk in chunks for p in positions(chunk)]},
    }


def positions(choice):
    return choice["logprobs"]["content"]


def top(position):
    return {entry["token"]: entry["logprob"] for entry in position["top_logprobs"]}


def enforce(token_ids):
    return {"enforced_tokens": {"tokens": [{"token": str(i)} for i in token_ids]}}


def claim_of(choice):
    tokens = [
        {"token": position["token"], "top_tokens": list(top(position))}
        for position in positions(choice)
    ]
    # Another seed, so that only forcing can bring the tokens back.
    return {"enforced_tokens": {"tokens": tokens}, "seed": 1234}


def replay(server, body, choice):
    return answer(server, body | claim_of(choice))


def assert_same(ours, theirs, tolerance=1e-3):
    for key in ("token_ids", "finish_reason", "stop_reason"):
        assert ours[key] == theirs[key]
    assert ours["message"]["content"] == theirs["message"]["content"]
    for a, b in zip(positions(ours), positions(theirs), strict=True):
        assert a["token"] == b["token"]
        assert top(a) == pytest.approx(top(b), abs=tolerance)
        assert a["logprob"] == pytest.approx(b["logprob"], abs=tolerance)


def assert_one_pass_is_stepping(server, body):
    stepped = answer(server, body | STEPWISE)
    passed = answer(server, body | {"replay_mode": "one-pass"})
    assert_same(passed, stepped, tolerance=1e-4)
    assert passed | {"logprobs": None} == stepped | {"logprobs": None}
    return passed


def audit(server, body, token_ids, **fields):
    return server.ok(CHAT, body | enforce(token_ids) | {"audit": True} | fields)[
        "audit"
    ]


def assert_replays_and_audits(server, prompt="Hello there", has_chunks=True):
    """For any model and parallelism, with the replay and the noise on."""
    settings = {"frequency_penalty": 1, "structured_outputs": {"regex": "[0-9]{9}"}}
    body = chat(server, prompt, logprobs_mode=MODES[1], temperature=2, **settings)
    if not has_chunks:
        refused = server.post(CHAT, body | enforce([9]) | {"audit": True})
        assert "a grammar without chunked prefill" in refused.text
        body |= {"structured_outputs": None, "min_tokens": 4}
    executed = answer(server, body)
    reply = server.ok(CHAT, body | enforce(executed["token_ids"]) | {"audit": True})
    assert_same(reply["choices"][0], executed)
    assert reply["audit"]["gaps"] == [0] * 4


def gap(ours, theirs):
    """The mean difference in the logprob of the answer's own tokens."""
    assert ours["token_ids"] == theirs["token_ids"]
    pairs = zip(positions(ours), positions(theirs), strict=True)
    return np.mean([abs(a["logprob"] - b["logprob"]) for a, b in pairs])


@contextmanager
def paused(server, preempt=False):
    server.ok(f"/pause?mode=keep&clear_cache={preempt}")
    try:
        yield
    finally:
        server.ok("/resume")


def in_one_batch(server, bodies):
    before = server.metric("vllm:iteration_tokens_total_count")
    with paused(server):
        streams = [open_stream(server, body) for body in bodies]
    choices = [joined(stream) for stream in streams]
    num_steps = server.metric("vllm:iteration_tokens_total_count") - before
    # Too few steps for any two to have missed each other.
    assert 0 < num_steps < 2 * min(len(choice["token_ids"]) for choice in choices)
    return choices
