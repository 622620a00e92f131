"""How a dropped keyword, or a tool without a grammar, is reported."""

import json

import pytest

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.guards import schemas
from vllm.guards.routes import HEADER
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tool_parsers.structural_tag_registry import get_model_structural_tag

WORD = {"type": "string"}
LOOKS_AHEAD = WORD | {"pattern": "^(?!a)[ab]$"}
HI = [{"role": "user", "content": "Hi"}]
STYLES = ["hermes", "minimax", "deepseek_v4", "glm_4_7", "qwen_3_coder", "llama"]


def requests_for(schema):
    outputs = {"structured_outputs": {"json": schema}}
    text = {"format": {"type": "json_schema", "name": "n", "schema": schema}}
    return {
        "/v1/chat/completions": {"messages": HI, "max_tokens": 1} | outputs,
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1} | outputs,
        "/v1/responses": {"input": "Hi", "max_output_tokens": 1, "text": text},
        "/inference/v1/generate": {
            "token_ids": [5],
            "sampling_params": {"max_tokens": 1} | outputs,
        },
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("schema", "header"),
    [
        (LOOKS_AHEAD | {"not": {"const": "b"}}, "not, pattern"),
        (WORD, None),
        # xgrammar would drop it, but upstream turns to guidance.
        ({"type": "number", "multipleOf": 0.5}, None),
    ],
)
def test_a_header_and_the_log_name_what_is_dropped(served, schema, header, stream):
    bodies = requests_for(schema)
    before = served.log.count("does not enforce these schema keywords: not, pattern")
    for route, body in bodies.items():
        reply = served.post(route, body | {"stream": stream})
        assert (reply.status_code, reply.headers.get(HEADER)) == (200, header), route
    after = served.log.count("does not enforce these schema keywords: not, pattern")
    assert after - before == (len(bodies) if header else 0)


def calling(style, value, **fields):
    """Sampling parameters that force a call of `echo`, or of `plot` with this value."""
    tools = [
        ChatCompletionToolsParam(
            function={
                "name": name,
                "strict": True,
                "parameters": {"type": "object", "properties": {"value": schema}},
            }
        )
        for name, schema in (("echo", WORD), ("plot", value))
    ]
    tag = get_model_structural_tag(style, tools, "required", reasoning=False)
    outputs = StructuredOutputsParams(structural_tag=json.dumps(tag.model_dump()))
    outputs._backend = "xgrammar"
    return SamplingParams(structured_outputs=outputs, **fields)


@pytest.mark.parametrize("style", STYLES)
def test_a_strict_server_refuses_a_tools_dropped_keyword_except_in_a_replay(style):
    unique = {"type": "array", "items": WORD, "uniqueItems": True}
    with pytest.raises(ValueError, match=r"uniqueItems.*--strict-schemas"):
        schemas.check(calling(style, unique), strict=True, request_id="id")
    schemas.check(calling(style, unique, trace_decode_token_ids=[5]), True, "id")
    schemas.check(calling(style, WORD), True, "id")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"type": "array", "items": [WORD, WORD]}, "items must be"),
        ({"type": "text"}, "type"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        (WORD | {"pattern": r"(a)\1"}, "Backreference"),
    ],
)
def test_a_tool_that_cannot_be_compiled_is_named_with_the_cause(style, value, cause):
    refusal = schemas.explain_tag(calling(style, value))
    assert refusal.parameter == "tools"
    assert "the tool 'plot'" in str(refusal)
    assert cause in str(refusal)
