"""Which JSON schemas 0.30 accepts, and which back end enforces them.

0.30's front end checks a schema against guidance or outlines if xgrammar lacks a
feature. But its engine keeps the back end of the first grammar that it meets, so on a
node that has served ordinary traffic, xgrammar compiles every schema.
"""

import json
from typing import Any

import xgrammar

from vllm.sampling_params import (
    SamplingParams,
    StructuredOutputsParams,
    check_json_nesting,
)
from vllm.v1.structured_output.backend_guidance import (
    has_guidance_unsupported_json_features,
    validate_guidance_grammar,
)
from vllm.v1.structured_output.backend_outlines import (
    validate_structured_output_request_outlines,
)
from vllm.v1.structured_output.backend_xgrammar import (
    has_xgrammar_unsupported_json_features,
)


def _as_the_release_sees(node: Any) -> Any:
    """Rewrite `node` so that 0.35 finds the unsupported features that 0.30 would."""
    if isinstance(node, list):
        return [_as_the_release_sees(item) for item in node]
    if not isinstance(node, dict):
        return node
    seen = {key: _as_the_release_sees(value) for key, value in node.items()}
    if isinstance(node.get("type"), list):
        del seen["type"]
    if "allOf" in node:
        seen["allOf, unnoticed"] = seen.pop("allOf")
    if "propertyNames" in node and isinstance(node.get("additionalProperties"), dict):
        seen.setdefault("properties", {})
    return seen


def adapt(outputs: StructuredOutputsParams) -> StructuredOutputsParams:
    """`outputs` must hold a JSON schema. Raises if 0.30 would refuse it."""
    check_json_nesting(outputs.json)
    schema: Any = outputs.json
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except ValueError:
            return outputs  # Upstream refuses it, in its own words.

    if has_xgrammar_unsupported_json_features(_as_the_release_sees(schema)):
        params = SamplingParams(structured_outputs=outputs)
        if has_guidance_unsupported_json_features(schema):
            validate_structured_output_request_outlines(params)
        else:
            validate_guidance_grammar(params)
    if not has_xgrammar_unsupported_json_features(schema):
        return outputs

    # 0.35 gives a structural tag to xgrammar, whatever features it has.
    content = {"type": "json_schema", "json_schema": schema}
    tag = json.dumps({"type": "structural_tag", "format": content})
    try:
        xgrammar.Grammar.from_structural_tag(tag)
    except RuntimeError:
        return outputs  # 0.30 fails in its engine, so there is no answer to match.
    return StructuredOutputsParams(structural_tag=tag)
