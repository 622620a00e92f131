"""An honest answer's text agrees with its ids under each network model's parsers.

The app and the parsers are real. Only the model follows a script.
"""

import asyncio
from dataclasses import replace
from itertools import product

import pytest

from tests.gonka.release import front_end, models
from tests.guards.test_parsed_answers import CALLS, CHAT, HI, holding
from vllm.fork import detokenizers
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.poc.cli.audit import chats
from vllm.poc.cli.audit.texts import Message, agree

ASKED = HI | {"chat_template_kwargs": {"thinking": True}, "return_token_ids": True}
PLOT = {"name": "plot", "parameters": holding({"type": "array"})}
WITH_TOOLS = ASKED | {"tools": [{"type": "function", "function": PLOT}]}
THOUGHT = "Is 2 < 3?\n</think>\n\n"


class Scripted(front_end.Engine):
    async def generate(self, prompt, params, request_id, **options):
        tokenizer, prompt_ids = self.renderer.tokenizer, prompt["prompt_token_ids"]
        ids = tokenizer.encode(self.script, add_special_tokens=False)
        ids = [*ids, tokenizer.eos_token_id][: params.max_tokens]
        end = "stop" if ids[-1] == tokenizer.eos_token_id else "length"
        detokenizer = detokenizers.following(prompt_ids, params, tokenizer)
        size = 1 if params.output_kind.name == "DELTA" else len(ids)
        for start in range(0, len(ids), size):
            new, is_last = ids[start : start + size], start + size >= len(ids)
            detokenizer.update(new, is_last and end == "stop")
            text = detokenizer.get_next_output_text(is_last, delta=True)
            reason = end if is_last else None
            output = CompletionOutput(0, text, new, None, None, finish_reason=reason)
            self.text = detokenizer.output_text
            yield RequestOutput(request_id, None, prompt_ids, None, [output], is_last)


def answered(flags, cases):
    """For each request and script: the answer, the same streamed, and its bare text."""

    async def run():
        found = []
        async with front_end.serving(flags, Scripted) as (client, engine):
            for request, engine.script in cases:
                both = []
                for body in request, request | {"stream": True}:
                    reply = await client.post(CHAT, json=body)
                    both += chats.answers(1, {"request": body, "response": reply.text})
                found.append((*both, engine.text))
        return found

    return asyncio.run(run())


@pytest.mark.slow
@pytest.mark.parametrize("name", models.MODELS)
def test_only_what_the_parsers_made_agrees_with_the_ids(name, tmp_path):
    call = CALLS[name] % '[1, "é\\n"]'
    calls = f"{THOUGHT}Wait.{call}{call}Done."
    cases = [
        (ASKED, THOUGHT + "It is <b>so</b>."),
        (ASKED, calls),
        (WITH_TOOLS, calls),
        (WITH_TOOLS, THOUGHT + call),
        (WITH_TOOLS, THOUGHT + call.replace("plot", "unknown")),
        (WITH_TOOLS, "Before the reasoning ends." + call),
    ]
    for length in range(6, len(call) + 25, 13):
        cases.append((WITH_TOOLS, calls[:length]))
        cases.append((WITH_TOOLS | {"max_completion_tokens": length}, calls))

    for whole, streamed, text in answered(models.save(name, tmp_path), cases):
        # A server without the parsers refuses a request with tools.
        unparsed = [] if "tools" in whole.request else [Message("", text, ())]
        for given, ours in product(
            [whole.message, streamed.message], [whole.message, *unparsed]
        ):
            assert agree(given, ours, text, whole.is_whole)
            longer = replace(given, content=given.content + "Buy.")
            assert not agree(longer, ours, text, whole.is_whole)
            if "Wait." in given.content:
                shorter = replace(given, content=given.content.replace("Wait.", ""))
                assert not agree(shorter, ours, text, whole.is_whole)
