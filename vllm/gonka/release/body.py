"""Differences from 0.30 that must be handled before a chat request is parsed."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from vllm.entrypoints.generate.base.protocol import PRIORITY_MAX, PRIORITY_MIN
from vllm.exceptions import VLLMValidationError
from vllm.fork.unknown_keys import MARK

# This extra field remembers a null `tool_choice`, which parsing turns into "auto".
TOOL_CHOICE_WAS_NULL = MARK + "tool_choice_was_null"
# The role of a placeholder message, which `messages` removes again. Without it the
# handler would refuse an empty conversation, which 0.30 may serve.
NO_MESSAGE = "_no_message"
_NEVER_NULL = ("bad_words", "skip_special_tokens", "watermarking")
_UNKNOWN_TO_THE_RELEASE = ("mm_payload", "return_mm_kwargs", "return_weight_versions")

_SWITCH = TypeAdapter(bool)


def _refuse(field: str, rule: str) -> None:
    raise VLLMValidationError(f"{field} {rule}.", parameter=field)


def adapt(body: dict[str, Any]) -> None:
    """Refuse what only 0.30 refuses, and fix in place what only 0.35 would refuse."""
    if body.get("tools") == []:
        _refuse("tools", "must hold at least one tool, or be left out")
    if body.get("tools") is None and body.get("tool_choice") == "auto":
        _refuse("tool_choice", 'may be "auto" only when tools are given')
    for field in _NEVER_NULL:
        if body.get(field, True) is None:
            _refuse(field, "must not be null")
    try:
        _SWITCH.validate_python(body.get("return_assistant_tokens_mask", False))
    except ValidationError:
        _refuse("return_assistant_tokens_mask", "must be true or false")

    if body.get("messages") == []:
        body["messages"] = [{"role": NO_MESSAGE}]
    if body.get("tool_choice", "auto") is None:
        body[TOOL_CHOICE_WAS_NULL] = True
        outputs = body.get("structured_outputs")
        if isinstance(outputs, dict) and any(
            outputs.get(kind) is not None for kind in ("json", "regex", "choice")
        ):
            _refuse("tool_choice", "must not be null beside structured_outputs")
    for field in _UNKNOWN_TO_THE_RELEASE:
        body.pop(field, None)
    for field in ("prompt_logprobs", "top_logprobs"):
        if isinstance(body.get(field), bool):
            body[field] = int(body[field])
    if type(priority := body.get("priority")) is int and -(2**63) <= priority < 2**63:
        body["priority"] = min(max(priority, PRIORITY_MIN), PRIORITY_MAX)
    # 0.30 applies its limit on bad words after it has dropped the repeats.
    words = body.get("bad_words")
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        body["bad_words"] = list(dict.fromkeys(words))
