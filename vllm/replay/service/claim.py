"""Read the answer that an executor claims.

The executor writes every byte of it, so a claim is refused only if it cannot be run at
all. A 400 whose `param` is "enforced_tokens" convicts the executor, and any other 400
passes it.

`enforced_tokens` may be parsed, or still be JSON text. Either way it is read in turns.
"""

import json
import re
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from typing import Annotated, Any

import msgspec
import numpy as np

from vllm.exceptions import VLLMValidationError
from vllm.fork import pace
from vllm.v1.replay import Mode

UNREAD = "replay.enforced_tokens"
"""The key of the ASGI scope under which a claim's JSON text goes to the handler."""
_BLOCK = 256
_BLOCK_BYTES = 1 << 15
_MAX_DIGITS = 18
_DECIMAL = re.compile(rf"[0-9]{{1,{_MAX_DIGITS}}}")
# Masked entries carry the lowest ids, which a model seldom ranks highly otherwise.
_NUM_LOW_IDS = 4
_MIN_TOP_IDS = 10


class BadClaim(VLLMValidationError):
    """No honest node could run it."""

    blames: str | None = "enforced_tokens"
    http_status = HTTPStatus.BAD_REQUEST

    def __init__(self, message: str) -> None:
        super().__init__(message, parameter=self.blames)
        self.message = message


class CannotRunHere(BadClaim):
    """Another node might run it, for instance one with a longer context."""

    blames = None


def _token_id(value: Any) -> int | None:
    if type(value) is int:
        return value if 0 <= value < 10**_MAX_DIGITS else None
    return int(value) if isinstance(value, str) and _DECIMAL.fullmatch(value) else None


class _Outline(msgspec.Struct):
    tokens: list[msgspec.Raw]


class _TextEntry(msgspec.Struct, gc=False):
    token: Annotated[str, msgspec.Meta(min_length=1, max_length=_MAX_DIGITS)]


class _NumberEntry(msgspec.Struct, gc=False):
    token: Annotated[int, msgspec.Meta(ge=0, lt=10**_MAX_DIGITS)]


_TEXT_ENTRIES = msgspec.json.Decoder(list[_TextEntry])
_NUMBER_ENTRIES = msgspec.json.Decoder(list[_NumberEntry])
_OPENING = re.compile(rb'\{\s*"tokens"\s*:\s*\[')
_KEY = re.compile(rb'"tokens"')
_BETWEEN_ENTRIES = re.compile(rb"\}\s*(,)\s*\{")


def _entries(enforced_tokens: Any) -> Any:
    if isinstance(enforced_tokens, msgspec.Raw):
        with suppress(msgspec.ValidationError):
            return msgspec.json.decode(enforced_tokens, type=_Outline).tokens
    return enforced_tokens.get("tokens") if isinstance(enforced_tokens, dict) else None


async def _blocks(enforced_tokens: Any) -> AsyncIterator[list[Any]]:
    """The entries, parsed a list at a time."""
    await pace.turn()
    entries = _entries(enforced_tokens)
    if not isinstance(entries, list):
        raise BadClaim('enforced_tokens must be {"tokens": [{"token": "id"}, ...]}')
    is_text = isinstance(enforced_tokens, msgspec.Raw)
    async for block in pace.blocks(len(entries), _BLOCK):
        yield _parsed(b",".join(entries[block])) if is_text else entries[block]


def _parsed(entries: bytes) -> list[Any]:
    try:
        return json.loads(b"[%s]" % entries)
    except (ValueError, RecursionError) as error:
        raise CannotRunHere(f"enforced_tokens is not JSON: {error}") from None


def _usual_ids(entries: memoryview) -> np.ndarray | None:
    """Ten times quicker than `_token_id`, if all tokens are decimals, or numbers."""
    block = b"[%s]" % entries
    with suppress(ValueError, RecursionError):
        tokens = [entry.token for entry in _TEXT_ENTRIES.decode(block)]
        if not "".join(tokens).encode().isdigit():
            return None
        return np.fromstring(" ".join(tokens), np.int64, sep=" ")
    with suppress(ValueError, RecursionError):
        return np.array([entry.token for entry in _NUMBER_ENTRIES.decode(block)])
    return None


async def _usual_start(
    claim: msgspec.Raw, most: int
) -> tuple[list[np.ndarray], msgspec.Raw]:
    """The ids of a long claim's first entries, and the claim without those.

    The text is cut where an entry seems to end. A block that parses proves it right.
    """
    text, found = memoryview(claim), []
    if not (opening := _OPENING.match(text)):
        return [], claim
    start = opening.end()
    while most > 0 and (comma := _BETWEEN_ENTRIES.search(text, start + _BLOCK_BYTES)):
        await pace.turn()
        if (ids := _usual_ids(text[start : comma.start(1)])) is None:
            break
        found.append(ids)
        start, most = comma.end(1), most - len(ids)
    if _KEY.search(text, start):  # Of two equal keys, the last counts.
        return [], claim
    return found, msgspec.Raw(opening[0] + (text[start:] if most > 0 else b"]}"))


async def token_ids(enforced_tokens: Any, most: int = sys.maxsize) -> np.ndarray:
    """The entries after the first `most` are not read."""
    first: list[np.ndarray] = []
    if isinstance(enforced_tokens, msgspec.Raw):
        first, enforced_tokens = await _usual_start(enforced_tokens, most)
    ids: list[int] = []
    num_first = sum(map(len, first))
    async for block in _blocks(enforced_tokens):
        for entry in block[: max(most - num_first - len(ids), 0)]:
            token = _token_id(entry.get("token")) if isinstance(entry, dict) else None
            if token is None:
                field = f"enforced_tokens.tokens[{num_first + len(ids)}].token"
                raise BadClaim(f"{field} must be a decimal token id")
            ids.append(token)
    return np.concatenate([*first, np.array(ids, np.int64)])[:most]


def check_vocabulary(ids: np.ndarray, vocab_size: int) -> None:
    if len(outside := np.flatnonzero(ids >= vocab_size)):
        raise BadClaim(
            f"Enforced token {outside[0]} has the id {ids[outside[0]]}, "
            f"outside the vocabulary of {vocab_size}"
        )


async def guess_mode(enforced_tokens: Any) -> Mode:
    """The executor's mode. Top tokens are only a hint, so bad ones are skipped."""
    num_ids = num_low = 0
    with suppress(BadClaim):
        async for block in _blocks(enforced_tokens):
            ids = [
                token_id
                for entry in block
                if isinstance(entry, dict) and isinstance(entry.get("top_tokens"), list)
                for token_id in map(_token_id, entry["top_tokens"])
                if token_id is not None
            ]
            num_ids += len(ids)
            num_low += sum(token_id < _NUM_LOW_IDS for token_id in ids)
    if num_ids >= _MIN_TOP_IDS and 10 * num_low > num_ids:
        return "processed_logprobs"
    return "raw_logprobs"
