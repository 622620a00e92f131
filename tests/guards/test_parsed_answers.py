"""The check finds the JSON behind reasoning, and in each network model's tool calls.

The app, the parsers and the grammars are real. Only the model follows a script.
"""

import asyncio
import json

import pytest

from tests.gonka.release import front_end, models
from vllm.guards import answers
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.request import Request

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
DSML = "｜DSML｜"  # noqa: RUF001
CALLS = {
    "minimax": '\n<minimax:tool_call>\n<invoke name="plot">\n<parameter name="xs">%s'
    "</parameter>\n</invoke>\n</minimax:tool_call>",
    "deepseek": f'\n\n<{DSML}tool_calls>\n<{DSML}invoke name="plot">\n<{DSML}parameter '
    f'name="xs" string="false">%s</{DSML}parameter>\n</{DSML}invoke>\n'
    f"</{DSML}tool_calls>",
    "glm": "<tool_call>plot<arg_key>xs</arg_key><arg_value>%s</arg_value></tool_call>",
    "hermes": '<tool_call>\n{"name": "plot", "arguments": {"xs": %s}}\n</tool_call>',
}
THOUGHT = "Not [3, 3].</think>"


def holding(xs):
    return {"type": "object", "properties": {"xs": xs}, "required": ["xs"]}


def calling(xs, choice="required"):
    function = {"name": "plot", "strict": True, "parameters": holding(xs)}
    tools = [{"type": "function", "function": function}]
    return HI | {"tools": tools, "tool_choice": choice}


def formatted(schema):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    return HI | {"response_format": form}


NUMBERS = {"type": "array", "items": {"type": "integer"}}
UNIQUE = NUMBERS | {"uniqueItems": True}
NOT_ONES = NUMBERS | {"not": {"const": [1, 1]}}


class Scripted(front_end.Engine):
    @answers.checked
    async def generate(self, prompt, params, request_id, **options):
        core = self.input_processor.process_inputs(
            request_id, prompt, params, front_end.TASKS
        )
        core.reasoning_ended = options["reasoning_ended"]
        core.reasoning_parser_kwargs = options["reasoning_parser_kwargs"]
        request = Request.from_engine_core_request(core, None)
        self.grammars.grammar_init(request)
        if request.use_structured_output:
            request.structured_output_request._grammar.result()
        tokenizer = self.renderer.tokenizer
        ids = tokenizer.encode(self.script, add_special_tokens=False)
        for token in (ids := [*ids, tokenizer.eos_token_id]):
            request.append_output_token_ids(token)
            assert self.grammars.accept_tokens(request, [token]), "against the grammar"
        output = CompletionOutput(0, self.script, ids, None, None, finish_reason="stop")
        yield RequestOutput(
            request_id, None, core.prompt_token_ids, None, [output], True
        )


def ask(flags, *scripted, route=CHAT):
    async def run():
        replies = []
        async with front_end.serving(flags, Scripted) as (client, engine):
            for body, engine.script in scripted:
                replies.append(await client.post(route, json=body))
        return replies

    return asyncio.run(run())


def flags_of(name, path):
    if name == "hermes":
        return [*models.save("minimax", path), "--tool-call-parser=hermes"]
    return models.save(name, path)


@pytest.mark.parametrize("name", CALLS)
def test_calls_and_answers_are_checked_after_the_reasoning(name, tmp_path):
    call = THOUGHT + CALLS[name]
    thinking = {"chat_template_kwargs": {"thinking": True}}
    cases = [
        (calling(UNIQUE), call),
        (calling(UNIQUE, "auto"), call),
        (formatted(NOT_ONES), THOUGHT + "%s"),
        (
            calling(UNIQUE, "auto") | formatted(NOT_ONES),
            THOUGHT + "%s",
        ),
    ]
    referring = calling({"$ref": "#/$defs/xs"})
    referring["tools"][0]["function"]["parameters"]["$defs"] = {"xs": UNIQUE}
    cases.insert(0, (referring, call))
    compact = {"structured_outputs": {"json": NUMBERS, "disable_any_whitespace": True}}
    *replies, refused = ask(
        flags_of(name, tmp_path),
        *(
            (body | thinking, script % xs)
            for body, script in cases
            for xs in ("[1, 2]", "[1, 1]")
        ),
        (calling(NUMBERS, "auto") | compact, ""),
    )
    assert [reply.status_code for reply in replies] == [200, 400] * len(cases)
    [called] = replies[0].json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(called["function"]["arguments"]) == {"xs": [1, 2]}
    assert "plot" in replies[1].text
    assert "uniqueItems at $.xs" in replies[1].text
    assert refused.json()["error"]["param"] == "disable_any_whitespace"


def test_a_strict_tool_is_checked_without_a_grammar_too(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENFORCE_STRICT_TOOL_CALLING", "0")
    strict, loose = calling(NUMBERS, "auto"), calling(NUMBERS, "auto")
    loose["tools"][0]["function"]["strict"] = False
    call = THOUGHT + CALLS["hermes"]
    right, wrong, unchecked = ask(
        flags_of("hermes", tmp_path),
        (strict, call % "[1]"),
        (strict, call % "true"),
        (loose, call % "true"),
    )
    assert (right.status_code, unchecked.status_code) == (200, 200)
    assert "breaks the keyword type at $.xs" in wrong.text


def test_an_answer_that_takes_too_long_to_check_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "CHECK_SECONDS", 0.2)
    schema = {"type": "string", "not": {"pattern": "^(a|aa)+$"}}
    script = THOUGHT + json.dumps("a" * 100 + "b")
    [reply] = ask(flags_of("hermes", tmp_path), (formatted(schema), script))
    assert reply.status_code == 400
    assert "cannot be checked for not" in reply.text


def test_the_profile_keeps_the_networks_status(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    compact = {"structured_outputs": {"json": NUMBERS, "whitespace_pattern": ""}}
    replies = ask(
        [*flags_of("hermes", tmp_path), "--no-enable-replay"],
        (formatted(NOT_ONES), THOUGHT + "[1, 1]"),
        (HI | compact | {"guided_regex": "a", "audit": True}, THOUGHT + "[ 1 ]"),
        (HI | {"enforced_str": "a"}, ""),
    )
    assert [reply.status_code for reply in replies] == [200, 200, 503]
    assert "--enable-replay" in replies[2].text


def test_under_the_profile_invocations_refuses_what_chat_does(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    flags = [*flags_of("hermes", tmp_path), "--no-enable-replay"]
    body, script = formatted(NUMBERS), THOUGHT + "[]"
    replies = ask(
        flags, (body, script), (body | {"tools": []}, script), route="/invocations"
    )
    assert [reply.status_code for reply in replies] == [200, 400]


def test_a_response_in_the_background_fails_and_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
    form = {"type": "json_schema", "name": "n", "schema": NOT_ONES}
    body = {"input": "Hi", "background": True, "text": {"format": form}}

    async def run():
        flags = flags_of("hermes", tmp_path)
        async with front_end.serving(flags, Scripted) as (client, engine):
            engine.script = THOUGHT + "[1, 1]"
            stream = await client.post("/v1/responses", json=body | {"stream": True})
            stored = (await client.post("/v1/responses", json=body)).json()
            while stored["status"] == "queued":
                await asyncio.sleep(0.01)
                stored = (await client.get(f"/v1/responses/{stored['id']}")).json()
            return stream.text, stored

    events, stored = asyncio.run(asyncio.wait_for(run(), 300))
    assert "breaks the keyword not" in events.rpartition("event: error")[2]
    assert stored["status"] == "failed"
    assert "breaks the keyword not" in stored["error"]["message"]
