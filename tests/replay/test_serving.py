"""The front end's corners that a tiny model cannot reach."""

import asyncio
import math
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers

from vllm.config.features import Features
from vllm.entrypoints.generate.base.protocol import DeltaMessage, FunctionCall
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.replay.service import planning
from vllm.replay.service.serving import (
    PlannedRequest,
    ReplayChat,
    with_lowest_masked_ids,
)
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens


def planned(claimed, **fields):
    """On a server that caps its answers at 3 tokens."""
    messages = [{"role": "user", "content": "Hi"}]
    chat = ChatCompletionRequest(messages=messages, replay_mode="stepwise", **fields)
    request = PlannedRequest.of(chat, None, max_logprobs=20)
    setting = planning.Setting(
        config=SimpleNamespace(
            model_config=SimpleNamespace(max_model_len=100), features=Features()
        ),
        default_params={"max_tokens": 3},
        eos_token_id=2,
        num_prompt_tokens=5,
        max_tokens=3,
        num_perturbations=0,
    )
    request._replay = asyncio.run(planning.plan(request, np.array(claimed), setting))
    return request


def test_masked_entries_take_the_lowest_free_ids():
    masked = Logprob(-math.inf)
    found = {2: masked, 0: Logprob(-0.5), 90: Logprob(-1.0), 77: masked, 31: masked}
    named = with_lowest_masked_ids(found)
    assert [(i, entry.logprob) for i, entry in named.items()] == [
        (2, -math.inf),
        (0, -0.5),
        (90, -1.0),
        (1, -math.inf),
        (3, -math.inf),
    ]


def test_the_servers_cap_on_answers_does_not_cut_a_replay():
    params = planned([9] * 10, seed=-5).to_sampling_params(3, {"max_tokens": 3})
    assert params.trace_decode_token_ids == [9] * 10 + [2]
    assert (params.max_tokens, params.seed) == (11, None)


@pytest.mark.parametrize(
    ("profile", "mode"), [("gonka", "raw_logprobs"), ("", "processed_logprobs")]
)
def test_only_the_profile_guesses_the_mode(monkeypatch, profile, mode):
    monkeypatch.setenv("VLLM_POC_PROFILE", profile)
    request = planned([9], enforced_tokens={"tokens": [{"top_tokens": ["9"] * 10}]})
    assert request._replay.plan.logprobs_mode == mode


def test_an_id_that_a_sentencepiece_tokenizer_lacks_has_no_text():
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"▁a": 0}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    assert convert_ids_list_to_tokens(tokenizer, [0, 5]) == [" a", ""]


def _raises(*args, **kwargs):
    raise ValueError("not a tool call")


def _calls(arguments):
    return lambda *_, **__: (None, None, [FunctionCall(name="f", arguments=arguments)])


@pytest.fixture
def handler():
    handler = ReplayChat.__new__(ReplayChat)
    vars(handler).update(
        response_role="assistant",
        return_tokens_as_token_ids=False,
        parser_cls=None,
        system_fingerprint=None,
        _include_reasoning_tokens_details=False,
        enable_auto_tools=False,
        enable_force_include_usage=False,
        enable_log_outputs=False,
        enable_per_request_metrics=False,
        enable_prompt_tokens_details=False,
    )
    return handler


@pytest.mark.parametrize(
    ("parse", "content"), [(_calls("{}"), ""), (_raises, "x"), (_calls("\ud83d"), "x")]
)
def test_text_that_breaks_the_parser_comes_back_unparsed(handler, parse, content):
    parser = SimpleNamespace(
        parse=parse, set_prompt_token_ids=len, count_reasoning_tokens=len
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    request = planned([9], tools=tools, tool_choice="required", include_reasoning=False)

    async def results():
        output = CompletionOutput(0, "x", [9], -1.0, [{9: Logprob(-1.0)}])
        yield RequestOutput("id", None, [1], None, [output], finished=True)

    arguments = ("id", "model", [], None, SimpleNamespace())
    reply = handler.chat_completion_full_generator(
        request, results(), *arguments, parser=parser
    )
    (choice,) = asyncio.run(reply).choices
    assert choice.message.content == content
    assert choice.logprobs.content[0].token == "9"


def streamed(handler, request, breaks):
    """The chunks of the answer "abc", from a parser that `breaks` on its "b"."""

    def parse_delta(delta_text, **_):
        return breaks() if delta_text == "b" else DeltaMessage(reasoning=delta_text)

    handler.parser_cls = SimpleNamespace(tool_parser_cls=None)
    handler._make_parser = lambda *_: SimpleNamespace(parse_delta=parse_delta)

    async def results():
        for text in "abc":
            output = CompletionOutput(0, text, [9], -1.0, [{9: Logprob(-1.0)}])
            yield RequestOutput("id", None, [1], None, [output], finished=False)

    async def read():
        given = "id", "model", [], SimpleNamespace(), SimpleNamespace()
        stream = handler.chat_completion_stream_generator_raw
        return [chunk async for chunk in stream(request, results(), *given)]

    return asyncio.run(read())[1:]  # The first only names the role.


@pytest.mark.parametrize("breaks", [_raises, lambda: DeltaMessage(content="\ud83d")])
def test_a_stream_goes_on_unparsed_once_its_text_breaks_the_parser(handler, breaks):
    chunks = streamed(handler, planned([9], stream=True), breaks)
    assert [chunk.choices[0].delta.content for chunk in chunks] == [None, "b", "c"]


def test_an_ordinary_stream_reports_its_parsers_error(handler):
    request = ChatCompletionRequest(messages=[], stream=True)
    assert "not a tool call" in streamed(handler, request, _raises)[-1].error.message
