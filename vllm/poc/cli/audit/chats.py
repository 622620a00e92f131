"""Find the answers in a record of a log, which holds a `request` and its `response`.

Either may be an object or its JSON text. A streamed response is the text of its events,
or a list of its chunks or of its lines.
"""

import json
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter, ValidationError

from vllm.fork.seeds import child_seed
from vllm.fork.unknown_keys import CLAIM_FIELDS
from vllm.poc.cli.audit.records import Unreadable
from vllm.poc.cli.audit.texts import Message

MAX_DEPTH = 256
"""Of a request. Python's own limit, near 1,000, must stay out of reach."""
_UNSEEDED = -1
_NOT_DATA = (":", "event:", "id:", "retry:")


class _Function(BaseModel):
    name: str | None = None
    arguments: str | dict | None = None


class _Call(BaseModel):
    index: int | None = None
    function: _Function | None = None


class _Part(BaseModel):
    """A message, or a stream's delta of one."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    index: int = 0
    # Some tools save 12 as 12.0, which the server would hold against the executor.
    token_ids: list[int] | None = None
    part: _Part | None = Field(None, validation_alias=AliasChoices("message", "delta"))
    finish_reason: str | None = None
    logprobs: Any = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(BaseModel):
    """A whole response reads as a stream of one chunk."""

    choices: list[_Choice] = []
    prompt_token_ids: list[int] | None = None
    usage: _Usage | None = None
    error: Any = None


_STREAM = TypeAdapter(list[_Chunk])
_INTEGER = TypeAdapter(int)


@dataclass
class Unfit(Exception):
    cause: str
    may_be_answer: bool = True
    """If so, a cheat may hide in it, and it counts against giving a verdict."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    record: int
    """Counted from 1."""
    choice: int
    request: dict[str, Any]
    """One that asks for this choice alone, but for its seed."""
    seeds: tuple[Any, ...]
    """What it may have been sampled with."""
    token_ids: list[int] | None
    message: Message | None
    finish_reason: str | None
    is_interrupted: bool
    positions: list[Any]
    """Its logprobs, as the log has them."""
    prompt_token_ids: list[int] | None
    num_prompt_tokens: int | None
    miscount: str | None
    """How `usage` contradicts the ids."""

    @property
    def is_whole(self) -> bool:
        """Whether the model ended it, and not a limit or a stop string."""
        is_stopped = self.finish_reason in ("stop", "tool_calls")
        return is_stopped and not self.request.get("stop")


def nested(value: Any) -> Iterator[tuple[Any, int]]:
    """Every object and list in `value`, with its depth."""
    pending = [(value, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list):
            yield value, depth
            inner = value.values() if isinstance(value, dict) else value
            pending += [(each, depth + 1) for each in inner]


def _events(text: str) -> list[Any]:
    if not text.lstrip().startswith(("data:", *_NOT_DATA)):
        return [] if text.strip() in ("", "[DONE]") else [json.loads(text)]
    # Not `splitlines`, which also splits at characters that JSON leaves unescaped.
    events = (line.strip().partition("data:") for line in text.split("\n"))
    found = [data.strip() for before, _, data in events if not before]
    return [json.loads(data) for data in found if data not in ("", "[DONE]")]


def _values(record: Any, name: str) -> list[Any]:
    """The part's value, or those of a stream's chunks."""
    if not isinstance(record, dict) or record.get(name) is None:
        raise Unfit(f"it has no {name!r}")

    def opened(items: list[Any]) -> list[Any]:
        found = (_events(each) if isinstance(each, str) else [each] for each in items)
        return [value for values in found for value in values]

    try:
        values = opened([record[name]])
        return opened(values[0]) if values and isinstance(values[0], list) else values
    except (ValueError, RecursionError) as error:
        raise Unfit(f"its {name} is not JSON: {error}") from None


def _request(record: Any) -> dict[str, Any]:
    match _values(record, "request"):
        case [{"messages": _} as request]:
            pass
        case _:
            raise Unfit("its request is not one for /v1/chat/completions")
    if any(depth > MAX_DEPTH for _, depth in nested(request)):
        raise Unfit(f"its request nests over {MAX_DEPTH} deep")
    if any(request.get(name) is not None for name in CLAIM_FIELDS):
        raise Unfit("it is a replay, whose tokens were not sampled", False)
    if request.get("use_beam_search"):
        raise Unfit("beam search does not sample")
    if request.get("stream") and request.get("include_reasoning") is False:
        raise Unfit("include_reasoning is false, which hides some of the tokens")
    return request


def _chunks(record: Any) -> list[_Chunk]:
    try:
        return _STREAM.validate_python(_values(record, "response"))
    except ValidationError as error:
        found = error.errors()[0]
        where = ".".join(map(str, ("response", *found["loc"][1:])))
        value = reprlib.repr(found["input"])
        raise Unfit(f"{where} is {value}: {found['msg']}") from None


def _seeds(seed: Any, choice: int) -> tuple[Any, ...]:
    """The log does not say whether the executor's seeds wrap at 32 bits or at 64."""
    if not choice or seed in (None, _UNSEEDED):
        return (seed,)
    try:
        seed = _INTEGER.validate_python(seed)
    except ValidationError:
        raise Unfit(f"its seed, {reprlib.repr(seed)}, is no integer") from None
    ways = (False, True) if 0 <= seed < 2**32 else (False,)
    return tuple(dict.fromkeys(child_seed(seed, choice, strict) for strict in ways))


def _message(pieces: list[_Choice]) -> Message | None:
    if not (parts := [piece.part for piece in pieces if piece.part]):
        return None
    calls: dict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for part in parts:
        for place, call in enumerate(part.tool_calls or ()):
            names, texts = calls[place if call.index is None else call.index]
            function = call.function or _Function()
            text = function.arguments or ""
            names.append(function.name or "")
            texts.append(text if isinstance(text, str) else json.dumps(text))
    return Message(
        "".join(part.reasoning or part.reasoning_content or "" for part in parts),
        "".join(part.content or "" for part in parts),
        tuple((max(names, key=len), "".join(texts)) for names, texts in calls.values()),
    )


def message_of(choice: Any) -> Message:
    """That of a choice in a server's reply."""
    return _message([_Choice.model_validate(choice)]) or Message("", "", ())


def _token_ids(pieces: list[_Choice]) -> list[int] | None:
    lists = [piece.token_ids for piece in pieces if piece.token_ids is not None]
    return [token_id for each in lists for token_id in each] if lists else None


def _positions(pieces: list[_Choice]) -> list[Any]:
    found = []
    for piece in pieces:
        match piece.logprobs:
            case {"content": list(content)}:
                found += content
    return found


def _miscount(
    usage: _Usage, request: dict[str, Any], token_ids: list[list[int] | None]
) -> str | None:
    # `usage` is that of all the choices, and a log may have kept only some.
    if None in token_ids or len(token_ids) != (request.get("n") or 1):
        return None
    count = sum(len(each or ()) for each in token_ids)
    if usage.completion_tokens in (None, count):
        return None
    return f"usage counts {usage.completion_tokens:,} tokens, and the ids {count:,}"


def answers(number: int, record: Any) -> list[Answer]:
    """One for each choice. Raises `Unfit`."""
    if isinstance(record, Unreadable):
        raise Unfit(record.cause, not record.is_cut_end)
    request, chunks = _request(record), _chunks(record)
    choices: dict[int, list[_Choice]] = defaultdict(list)
    for piece in (piece for chunk in chunks for piece in chunk.choices):
        choices[piece.index].append(piece)
    if not choices:
        if any(chunk.error for chunk in chunks):
            raise Unfit("its response is an error", False)
        raise Unfit("its response has no choices")
    usage = next((each.usage for each in chunks[::-1] if each.usage), _Usage())
    prompt = next((c.prompt_token_ids for c in chunks if c.prompt_token_ids), None)
    token_ids = {index: _token_ids(pieces) for index, pieces in choices.items()}
    miscount = _miscount(usage, request, list(token_ids.values()))

    def answer(index: int, pieces: list[_Choice]) -> Answer:
        reason = next((p.finish_reason for p in pieces if p.finish_reason), None)
        return Answer(
            record=number,
            choice=index,
            request=request | {"n": 1},
            seeds=_seeds(request.get("seed"), index),
            token_ids=token_ids[index],
            message=_message(pieces),
            finish_reason=reason,
            is_interrupted=reason == "abort" or (not reason and len(chunks) > 1),
            positions=_positions(pieces),
            prompt_token_ids=prompt,
            num_prompt_tokens=len(prompt) if prompt else usage.prompt_tokens,
            miscount=miscount,
        )

    return [answer(*each) for each in sorted(choices.items())]
