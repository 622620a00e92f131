"""Read a log of chat: records that each hold a `request` and its `response`.

Either may be an object or its JSON text. A streamed response is the list of its chunks,
or the text of its events.
"""

import json
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from vllm.fork.commands.files import json_values
from vllm.fork.commands.report import CommandError, tell

_UNSEEDED = -1


class _Choice(BaseModel):
    index: int = 0
    # Some tools save 12 as 12.0, which the server would hold against the executor.
    token_ids: list[int] | None = None


class _Chunk(BaseModel):
    """A whole response reads as a stream of one chunk."""

    choices: list[_Choice] = []
    prompt_token_ids: list[int] | None = None
    error: Any = None


_STREAM = TypeAdapter(list[_Chunk])
_INTEGER = TypeAdapter(int)


class _Unfit(Exception):
    """Why a record cannot be audited."""


@dataclass(frozen=True)
class Answer:
    record: int
    """Counted from 1."""
    choice: int
    request: dict[str, Any]
    """One that asks for this choice alone."""
    token_ids: list[int]
    prompt_token_ids: list[int] | None


@dataclass(frozen=True)
class Skipped:
    record: int
    cause: str


def _parsed(record: Any, name: str) -> Any:
    if not isinstance(record, dict) or record.get(name) is None:
        raise _Unfit(f"it has no {name!r}")
    if not isinstance(text := record[name], str):
        return text
    try:
        if not text.lstrip().startswith(("data:", ":")):
            return json.loads(text)
        # Not `splitlines`, which also splits at characters that JSON leaves unescaped.
        events = (line.strip().partition("data:") for line in text.split("\n"))
        found = [data.strip() for before, _, data in events if not before]
        return [json.loads(data) for data in found if data not in ("", "[DONE]")]
    except (ValueError, RecursionError) as error:
        raise _Unfit(f"its {name} is not JSON: {error}") from None


def _request(record: Any) -> dict[str, Any]:
    request = _parsed(record, "request")
    if not isinstance(request, dict) or "messages" not in request:
        raise _Unfit("its request is not one for /v1/chat/completions")
    if any(request.get(f"enforced_{kind}") is not None for kind in ("tokens", "str")):
        raise _Unfit("it is a replay, whose tokens were not sampled")
    if request.get("use_beam_search"):
        raise _Unfit("beam search does not sample")
    if request.get("stream") and request.get("include_reasoning") is False:
        raise _Unfit("include_reasoning is false, which hides some of the tokens")
    return request


def _chunks(record: Any) -> list[_Chunk]:
    response = _parsed(record, "response")
    try:
        return _STREAM.validate_python(
            response if isinstance(response, list) else [response]
        )
    except ValidationError as error:
        found = error.errors()[0]
        where = ".".join(map(str, ("response", *found["loc"][1:])))
        value = reprlib.repr(found["input"])
        raise _Unfit(f"{where} is {value}: {found['msg']}") from None


def _alone(request: dict[str, Any], choice: int) -> dict[str, Any]:
    """vLLM samples each choice with the request's seed plus that choice's index."""
    seed = request.get("seed")
    if choice and seed not in (None, _UNSEEDED):
        try:
            seed = _INTEGER.validate_python(seed) + choice
        except ValidationError:
            raise _Unfit(f"its seed, {reprlib.repr(seed)}, is no integer") from None
    return request | {"seed": seed, "n": 1}


def _answers(number: int, record: Any) -> list[Answer]:
    request, chunks = _request(record), _chunks(record)
    token_ids: dict[int, list[int]] = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        if choice.token_ids:
            token_ids.setdefault(choice.index, []).extend(choice.token_ids)
    if not token_ids:
        if any(chunk.error for chunk in chunks):
            raise _Unfit("its response is an error")
        # Logprobs cannot stand in: a token written "12" may be an id or a text.
        raise _Unfit("its response has no token_ids; ask with return_token_ids")
    prompt = chunks[0].prompt_token_ids
    return [
        Answer(number, choice, _alone(request, choice), ids, prompt)
        for choice, ids in sorted(token_ids.items())
    ]


def _records(path: Path) -> Iterator[Any]:
    for value in json_values(path):
        yield from value if isinstance(value, list) else [value]


def read(path: Path) -> tuple[list[Answer], list[Skipped]]:
    # A repeat is no new evidence, and would count one unlucky answer many times.
    distinct: dict[str, Answer] = {}
    skipped, num_answers = [], 0
    for number, record in enumerate(_records(path), 1):
        try:
            for answer in _answers(number, record):
                key = json.dumps([answer.request, answer.token_ids], sort_keys=True)
                distinct.setdefault(key, answer)
                num_answers += 1
        except _Unfit as cause:
            skipped.append(Skipped(number, str(cause)))
    if not (distinct or skipped):
        raise CommandError(f"{path} holds no records")
    if num_repeats := num_answers - len(distinct):
        tell("note", f"{path}: {num_repeats:,} answers repeat others, and count once")
    return list(distinct.values()), skipped
