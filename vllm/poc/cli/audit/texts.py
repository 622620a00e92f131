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

# A tag, one that the answer's end has cut, or a word in square brackets.
_MARKUP = re.compile(r"(<[^<>\n]{1,80}>|<(?! )[^<>\n]{0,80}\Z|\[/?[A-Z_]+\])")
_CALL_MARKUP = re.compile(r"<[^<>\s]{0,40}call[^<>\s]{0,40}>")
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


def _is_left_of(given: str, text: str, calls_start: int) -> bool:
    """Whether `given` is `text`, less markup and less parts from `calls_start` on."""
    # MiniMax's parser repeats the marker with which the prompt ends.
    given = given.strip().removeprefix("<think>").lstrip()
    at = offset = 0
    for index, part in enumerate(_MARKUP.split(text)):
        if given.startswith(kept := part.strip(), at):
            at += len(kept)
            while given[at : at + 1].isspace():
                at += 1
        elif not index % 2 and offset < calls_start:
            return False
        offset += len(part)
    return at == len(given)


def _calls_start(text: str, has_calls: bool) -> int:
    """A parser also drops a call that it cannot use, and may drop what follows one."""
    if marker := _CALL_MARKUP.search(text):
        return marker.start()
    return 0 if has_calls else len(text)


def _ends_inside_a_call(text: str) -> bool:
    markers = _CALL_MARKUP.findall(text)
    return bool(markers) and not re.search("/|end", markers[-1])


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
    is_complete &= not _ends_inside_a_call(text)
    said = given.reasoning + given.content
    if not has_same_calls:
        if is_complete and ours.calls:
            # A stream leaves a call as text if the reasoning has not ended before it.
            return not given.calls and _is_left_of(said, text, len(text))
        # Plain text of a finished answer is no call, whatever words it has.
        if is_complete and not _SYNTAX.search(text):
            return False
        if not _has_words_of(" ".join(map(" ".join, given.calls)), text):
            return False
    texts = [text]
    if not given.reasoning:
        texts.append(_TO_THE_END_OF_REASONING.sub("", text, count=1))
    has_calls = bool(given.calls or ours.calls)
    return any(_is_left_of(said, t, _calls_start(t, has_calls)) for t in texts)
