"""Logprobs that are written late read as upstream's, and others run meanwhile."""

import asyncio
import json
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from pydantic_core import to_json

from tests.support import tiny_models
from vllm.entrypoints.openai.responses import context as contexts
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.fork import pace
from vllm.fork.logprobs import deferred
from vllm.fork.logprobs.responses import Responses
from vllm.fork.logprobs.rows import LogprobRows, Processor
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.parser.harmony import ChunkResult, HarmonyParser, Segment
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.logprobs import LogprobsProcessor

NUM_TOKENS = 3 * deferred.BLOCK + 1
MESSAGES = [{"role": "user", "content": "Côte d'Ivoire"}]
GREEDY = {"temperature": 0, "ignore_eos": True}


def events(server, path, body):
    reply = server.post(path, body | {"stream": True})
    assert reply.status_code == 200, reply.text
    lines = reply.content.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


def close_to(value):
    """The prefix cache moves the last digits."""
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    if isinstance(value, list):
        return [close_to(each) for each in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("start", [None, 3])
def test_rows_read_as_upstreams_lists(start):
    """Half of these tokens are parts of characters, whose text depends on others."""
    rng = np.random.default_rng(0)
    ids = rng.integers(tiny_models.VOCAB_SIZE, size=(200, 6), dtype=np.int32)
    arrays = ids, -rng.random(ids.shape, np.float32), rng.integers(1, 9, len(ids))
    params = SamplingParams(logprobs=4, prompt_logprobs=5, prompt_logprob_start=start)
    request = SimpleNamespace(sampling_params=params)
    stock = LogprobsProcessor.from_new_request(tiny_models.tokenizer(), request)
    with deferred.deferring():
        ours = Processor.from_new_request(tiny_models.tokenizer(), request)
    for each in stock, ours:
        each._update_prompt_logprobs(tuple(map(torch.from_numpy, arrays)))
        for step in slice(1), slice(1, 4), slice(4, None):
            each._update_sample_logprobs((*(array[step] for array in arrays), None))
    assert isinstance(ours.logprobs, LogprobRows)
    assert list(ours.prompt_logprobs) == stock.prompt_logprobs
    assert list(ours.logprobs) == stock.logprobs
    joined = ours.logprobs[-9:][:4]
    joined.extend(ours.logprobs[-5:])
    assert list(joined) == stock.logprobs[-9:]


def test_many_writers_share_one_slice_of_each_pass_of_the_loop(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pace, "time", clock)

    def items(block):
        clock.now += 1  # Each block uses up a slice.
        return list(range(block.start, block.stop))

    async def write():
        return b"".join([piece async for piece in deferred.Array(NUM_TOKENS, items)])

    async def main():
        writers, holds = asyncio.gather(*(write() for _ in range(20))), []
        while not writers.done():
            before = clock.now
            await asyncio.sleep(0)
            holds.append(clock.now - before)
        return writers.result(), holds

    texts, holds = asyncio.run(main())
    assert [json.loads(text) for text in texts] == [list(range(NUM_TOKENS))] * 20
    assert max(holds) == 1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/chat/completions",
            {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3},
        ),
        ("/inference/v1/generate", {"output_mode": "tokens"}),
        ("/inference/v1/generate", {"output_mode": "text"}),
    ],
)
def test_a_long_part_is_its_short_deltas_joined(served, path, body):
    """Short deltas are written by upstream alone."""

    def positions(replies):
        scored = [reply["choices"][0]["logprobs"] for reply in replies]
        return [each for part in scored if part for each in part["content"]]

    def asking(**fields):
        fields |= GREEDY | {"max_tokens": NUM_TOKENS}
        if "messages" in body:
            return body | fields
        params = fields | {"logprobs": 3}
        return body | {"token_ids": [9, 8, 7], "sampling_params": params}

    expected = positions(events(served, path, asking()))
    assert len(expected) == NUM_TOKENS
    reply = served.post(path, asking())
    assert int(reply.headers["Content-Length"]) == len(reply.content)
    assert positions([reply.json()]) == close_to(expected)
    assert positions(events(served, path, asking(stream_interval=9))) == close_to(
        expected
    )


def test_a_response_has_the_same_logprobs_in_every_place(served):
    # Only ASCII, as upstream drops the logprobs of a delta that has no text yet.
    body = {"input": "Hello", "max_output_tokens": NUM_TOKENS, "top_logprobs": 3}
    body |= GREEDY | {"include": ["message.output_text.logprobs"]}
    body["logit_bias"] = dict.fromkeys(range(32, 90), 50)
    (part,) = served.ok("/v1/responses", body)["output"][0]["content"]
    expected = close_to(part["logprobs"])
    assert "".join(each["token"] for each in expected) == part["text"]
    assert [len(each["top_logprobs"]) for each in expected] == [3] * NUM_TOKENS

    stream = events(served, "/v1/responses", body)
    *_, part_done, item_done, last = stream
    assert part_done["part"]["logprobs"] == expected
    assert item_done["item"]["content"][0]["logprobs"] == expected
    assert last["response"]["output"][0]["content"][0]["logprobs"] == expected
    deltas = [each for event in stream for each in event.get("logprobs", ())]
    assert [(each["token"], each["logprob"]) for each in deltas] == [
        (each["token"], each["logprob"]) for each in expected
    ]


def test_every_route_scores_a_prompt_alike(served):
    fields = {"max_tokens": 1, "prompt_logprobs": 2, "return_token_ids": True}
    chat = served.ok("/v1/chat/completions", {"messages": MESSAGES} | fields)
    ids, expected = chat["prompt_token_ids"], chat["prompt_logprobs"]
    texts = [
        row[str(i)]["decoded_token"]
        for i, row in zip(ids, expected, strict=True)
        if row
    ]
    assert "C" + "".join(texts) == MESSAGES[0]["content"]
    choices = served.ok("/v1/completions", {"prompt": ids, "n": 2} | fields)["choices"]
    assert [each["prompt_logprobs"] for each in choices] == [close_to(expected)] * 2
    params = {"max_tokens": 1, "prompt_logprobs": 2}
    body = {"token_ids": ids, "sampling_params": params}
    reply = served.ok("/inference/v1/generate", body)
    assert reply["prompt_logprobs"] == close_to(expected)


def test_a_plain_context_decodes_nothing_as_it_takes_an_output(monkeypatch):
    request = SimpleNamespace(sampling_params=SamplingParams(logprobs=0))
    with deferred.deferring():
        rows = Processor.from_new_request(tiny_models.tokenizer(), request)
    ids = np.full((NUM_TOKENS, 1), 40)
    rows._update_sample_logprobs(
        (ids, np.zeros(ids.shape, np.float32), ids[:, 0], None)
    )
    choice = CompletionOutput(0, "", ids[:, 0].tolist(), 0, rows.logprobs, None)
    context = contexts.SimpleContext()
    monkeypatch.delattr(LogprobRows, "_decode")
    context.append_output(RequestOutput("id", None, [1], None, [choice], True))
    assert context.final_output.outputs[0].logprobs is rows.logprobs


def test_harmonys_context_decodes_nothing_until_the_reply_is_written(monkeypatch):
    """Harmony's vocabulary is not at hand, so the parser takes every token for text."""
    plain = SimpleNamespace(is_special_token=lambda token: False)
    monkeypatch.setattr(contexts, "get_encoding", lambda: plain)
    tokenizer, rng = tiny_models.tokenizer(), np.random.default_rng(0)
    ids = rng.permuted(np.tile(np.arange(32, 90), (NUM_TOKENS, 1)), axis=1)[:, :4]
    arrays = ids, -rng.random(ids.shape, np.float32), np.ones(NUM_TOKENS, int), None
    request = ResponsesRequest(
        input="Hi", include=["message.output_text.logprobs"], top_logprobs=3
    )
    message = object()
    segments = [Segment("final", None, "a", None, i) for i in range(NUM_TOKENS)]
    parser = Mock(
        HarmonyParser,
        process_chunk=lambda _: ChunkResult(list(segments), 0),
        flush=lambda: [Segment("final", None, "", message)],
    )

    def made_by(kind):
        handler, params = object.__new__(kind), SamplingParams(logprobs=3)
        handler.return_tokens_as_token_ids = handler.use_harmony = False
        context = contexts.HarmonyContext([], [], None, response_parser=parser)
        if kind is Responses:
            handler._prepare(request, params, context)
        rows = Processor.from_new_request(
            tokenizer, SimpleNamespace(sampling_params=params)
        )
        rows._update_sample_logprobs(arrays)
        choice = CompletionOutput(0, "", ids[:, 0].tolist(), 0, rows.logprobs, None)
        context.append_output(RequestOutput("id", None, [1], None, [choice], True))
        entries = context.logprobs_by_message[id(message)]
        return handler._create_harmony_logprobs(entries, request, tokenizer)

    async def written():
        with deferred.deferring() as parts:
            with monkeypatch.context() as patch:
                patch.delattr(LogprobRows, "_decode")
                stand_in = to_json(made_by(Responses))
            return b"".join([piece async for piece in parts.filled(stand_in)])

    expected = to_json(made_by(OpenAIServingResponses))
    assert len(json.loads(expected)) == NUM_TOKENS
    assert asyncio.run(written()) == expected
