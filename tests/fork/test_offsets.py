"""`text_offset` points into the text that a completion returns."""

import asyncio
from types import SimpleNamespace

import pytest
import tokenizers
import transformers

from tests.fork.test_logprobs import events
from tests.support import tiny_models
from vllm.fork.logprobs import offsets

PATH = "/v1/completions"
PROMPT = "é🙂 a"
# A token for each byte. The bytes of a character all start where it does.
IN_PROMPT = [0, 0, 1, 1, 1, 1, 2, 3]


def completed(server, stream, **fields):
    body = server.completion(PROMPT, 0, logprobs=0, return_token_ids=False) | fields
    replies = events(server, PATH, body) if stream else [server.ok(PATH, body)]
    choices = [reply["choices"][0] for reply in replies]
    found = [offset for each in choices for offset in each["logprobs"]["text_offset"]]
    return "".join(each["text"] for each in choices), found


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_do_not_depend_on_the_tokens_names(served, stream, as_ids):
    fields = {"return_tokens_as_token_ids": as_ids, "allowed_token_ids": [64]}
    assert completed(served, stream, echo=True, **fields) == (PROMPT, IN_PROMPT)
    fields["max_tokens"] = 3
    assert completed(served, stream, **fields) == ("aaa", [0, 1, 2])
    assert completed(served, stream, echo=True, **fields) == (
        PROMPT + "aaa",
        [*IN_PROMPT, 4, 5, 6],
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_special_token_that_the_text_skips_takes_no_room(served, stream):
    fields = {"max_tokens": 3, "allowed_token_ids": [2]}
    assert completed(served, stream, **fields) == ("", [0, 0, 0])


def test_the_tokens_of_a_stop_string_start_at_the_end(served):
    fields = {"max_tokens": 9, "allowed_token_ids": [64], "stop": "aaa", "echo": True}
    assert completed(served, False, **fields) == (PROMPT, [*IN_PROMPT, 4, 4, 4])


def in_prompt(tokenizer, text):
    async def tokenize(prompt, params):
        found = tokenizer(prompt["prompt"], return_offsets_mapping=True)
        return {
            "prompt_token_ids": found["input_ids"],
            "prompt_token_offsets": found["offset_mapping"],
        }

    renderer = SimpleNamespace(
        get_tokenizer=lambda: tokenizer, tokenize_prompt_async=tokenize
    )
    return asyncio.run(offsets.in_prompt(text, tokenizer.encode(text), renderer, True))


def test_a_bos_takes_room_only_where_the_text_has_it():
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = (
        tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
        )
    )
    assert in_prompt(tokenizer, "Peru") == [0, 0, 1, 2, 3]
    assert in_prompt(tokenizer, "a<s>b") == [0, 0, 1, 4]
    assert in_prompt(tokenizer, "<s>ab") == [0, 0, 3, 4]


def test_a_space_that_the_tokenizer_adds_takes_no_room():
    vocabulary = {"▁": 0, "a": 1, "b": 2, "▁a": 3}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    assert in_prompt(tokenizer, "ab ab") == [0, 1, 2, 4]


def test_offsets_follow_the_text_as_it_was_before_it_was_normalised():
    tokenizer = tiny_models.tokenizer()
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    assert in_prompt(tokenizer, "e\u0301ab") == [0, 0, 1, 3]
