"""Whether the user was given what an answer's token ids say.

The executor's parsers split the text into reasoning, content and tool calls. This
server's may be others, or none, and a stream is split a little differently. So what
differs from this server's message is held against the unparsed text, of which a parser
drops only the markup.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

_MARKUP = re.compile(r"(<[^<>\n]{1,80}>|\[/?[A-Z_]+\])")
_TO_THE_END_OF_REASONING = re.compile(r".*?</[\w:]*think\w*>", re.DOTALL)
_SYNTAX = re.compile(r"[<{\[]")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Message:
    reasoning: str
    content: str
    calls: tuple[tuple[str, str], ...]
    """The name and the arguments of each."""

    def without_echo(self, request: dict[str, Any]) -> "Message":
        """`echo` repeats the message that the answer continues."""
        match request:
            case {"echo": True, "messages": [*_, {"content": str(last)}]} if (
                request.get("add_generation_prompt") is False
                or request["messages"][-1].get("role") == "assistant"
            ):
                return replace(self, content=self.content.removeprefix(last))
        return self


def _plain(value: Any) -> Any:
    """Parsers differ on spaces, and on whether 1 is an argument's number or text."""
    if isinstance(value, str):
        with suppress(ValueError):
            return _plain(json.loads(value))
        return value.strip()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _calls(message: Message) -> list[Any]:
    try:
        return [(name, _plain(text or "{}")) for name, text in message.calls]
    except RecursionError:
        return list(message.calls)


def _unused(given: str, text: str) -> list[str] | None:
    """The parts between `text`'s markup that `given` lacks. None if it has others."""
    at, unused = 0, []
    given = given.strip()
    for index, part in enumerate(map(str.strip, _MARKUP.split(text))):
        if given.startswith(part, at):
            at += len(part)
            while given[at : at + 1].isspace():
                at += 1
        elif part and not index % 2:
            unused.append(part)
    return unused if at == len(given) else None


def _has_words_of(calls: Any, text: str) -> bool:
    """For a call that was cut off, of which a stream has a part and a reply nothing."""
    given, said = (set(_WORD.findall(each.lower())) for each in (str(calls), text))
    return given <= said | {"true", "false", "null"}


def agree(given: Message, ours: Message, text: str, is_complete: bool) -> bool:
    """`ours` is `text` as this server parses it."""
    has_same_calls = _calls(given) == _calls(ours)
    has_same_content = given.content.strip() == ours.content.strip()
    # A request may hide the reasoning, and many loggers drop it.
    has_same_reasoning = given.reasoning.strip() in ("", ours.reasoning.strip())
    if has_same_calls and has_same_content and has_same_reasoning:
        return True
    if not has_same_calls:
        # Plain text of a finished answer is no call, whatever words it has.
        if is_complete and (ours.calls or not _SYNTAX.search(text)):
            return False
        if not _has_words_of(" ".join(map(" ".join, given.calls)), text):
            return False
    texts = [text]
    if not given.reasoning:
        texts.append(_TO_THE_END_OF_REASONING.sub("", text, count=1))
    has_calls = bool(given.calls or ours.calls)
    found = (_unused(given.reasoning + given.content, each) for each in texts)
    return any(unused is not None and (has_calls or not unused) for unused in found)
