"""Rewrite a conversation so that 0.35 renders it as 0.30 renders the original."""

from typing import Any

from vllm.gonka.release.body import NO_MESSAGE
from vllm.renderers.chat_utils.chat_message import (
    TEXT_PART_TYPES,
    parse_chat_message_content_mm_part,
)


def _parts(message: dict[str, Any]) -> list[Any]:
    content = message.get("content")
    if content is None:
        return []
    return [content] if isinstance(content, str) else list(content)


def _joined(parts: list[Any]) -> list[Any]:
    """The parts joined into one text, unless there is media among them."""
    texts = []
    for part in parts:
        kind, text = (
            ("text", part)
            if isinstance(part, str)
            else parse_chat_message_content_mm_part(part)
        )
        if kind not in TEXT_PART_TYPES and kind != "tool_reference":
            return parts
        if text:
            texts.append(text)
    return ["\n".join(texts)]  # type: ignore[arg-type]


def _kept_whole(part: Any) -> Any:
    """0.35 cuts a billing header from a `text` part, but not from an `input_text`."""
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return part | {"type": "input_text"} if part.get("type") == "text" else part


def _adapted(message: Any, is_deepseek: bool) -> Any:
    if not isinstance(message, dict):
        return message
    parts = _parts(message)
    if is_deepseek:
        parts = _joined(parts)
    if message["role"] == "system":
        parts = [_kept_whole(part) for part in parts]
    # 0.35 would put a refusal in the place of an assistant's missing content.
    return message | {"content": parts, "refusal": None}


def adapt(messages: list[Any], is_deepseek: bool, has_tools: bool) -> list[Any]:
    if messages == [{"role": NO_MESSAGE}]:
        messages = []
    adapted = [_adapted(message, is_deepseek) for message in messages]
    if is_deepseek and has_tools:
        # 0.35 appends the tools to the first system message. 0.30 puts them first.
        adapted.insert(0, {"role": "system", "content": ""})
    return adapted
