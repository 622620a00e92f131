"""Read the answer that an executor claims.

The executor writes every byte of it, so a claim is refused only if it cannot be run at
all. A 400 whose `param` is "enforced_tokens" convicts the executor, and any other 400
passes it.

`enforced_tokens` may be parsed, or still be JSON text. Either way it is read in turns.
"""

import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from typing import Annotated, Any, Literal

import msgspec

from vllm.exceptions import VLLMValidationError
from vllm.fork import pace

Mode = Literal["raw_logprobs", "processed_logprobs"]

UNREAD = "replay.enforced_tokens"
"""The key of the ASGI scope under which a claim's JSON text goes to the handler."""
_BLOCK = 256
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


class _UsualEntry(msgspec.Struct, gc=False):
    token: Annotated[str, msgspec.Meta(min_length=1, max_length=_MAX_DIGITS)]


_USUAL_ENTRIES = msgspec.json.Decoder(list[_UsualEntry])


def _entries(enforced_tokens: Any) -> Any:
    if isinstance(enforced_tokens, msgspec.Raw):
        with suppress(msgspec.ValidationError):
            return msgspec.json.decode(enforced_tokens, type=_Outline).tokens
    return enforced_tokens.get("tokens") if isinstance(enforced_tokens, dict) else None


async def _blocks(enforced_tokens: Any) -> AsyncIterator[list[Any] | bytes]:
    """The entries, a list at a time. It is JSON text if the claim is."""
    await pace.turn()
    entries = _entries(enforced_tokens)
    if not isinstance(entries, list):
        raise BadClaim('enforced_tokens must be {"tokens": [{"token": "id"}, ...]}')
    is_text = isinstance(enforced_tokens, msgspec.Raw)
    async for block in pace.blocks(len(entries), _BLOCK):
        yield b"[%s]" % b",".join(entries[block]) if is_text else entries[block]


def _parsed(block: list[Any] | bytes) -> list[Any]:
    try:
        return json.loads(block) if isinstance(block, bytes) else block
    except (ValueError, RecursionError) as error:
        raise CannotRunHere(f"enforced_tokens is not JSON: {error}") from None


def _usual_ids(block: bytes) -> list[int] | None:
    """Several times quicker than `_token_id`, if every token is a decimal string."""
    try:
        tokens = [entry.token for entry in _USUAL_ENTRIES.decode(block)]
    except (ValueError, RecursionError):
        return None
    digits = "".join(tokens)
    return list(map(int, tokens)) if digits.isascii() and digits.isdigit() else None


async def token_ids(enforced_tokens: Any) -> list[int]:
    ids: list[int] = []
    async for block in _blocks(enforced_tokens):
        if isinstance(block, bytes) and (usual := _usual_ids(block)):
            ids += usual
            continue
        for entry in _parsed(block):
            token = _token_id(entry.get("token")) if isinstance(entry, dict) else None
            if token is None:
                field = f"enforced_tokens.tokens[{len(ids)}].token"
                raise BadClaim(f"{field} must be a decimal token id")
            ids.append(token)
    return ids


def check_vocabulary(ids: list[int], vocab_size: int) -> None:
    for index, token_id in enumerate(ids):
        if token_id >= vocab_size:
            raise BadClaim(
                f"Enforced token {index} has the id {token_id}, "
                f"outside the vocabulary of {vocab_size}"
            )


async def guess_mode(enforced_tokens: Any) -> Mode:
    """The executor's mode. Top tokens are only a hint, so bad ones are skipped."""
    num_ids = num_low = 0
    with suppress(BadClaim):
        async for block in _blocks(enforced_tokens):
            ids = [
                token_id
                for entry in _parsed(block)
                if isinstance(entry, dict) and isinstance(entry.get("top_tokens"), list)
                for token_id in map(_token_id, entry["top_tokens"])
                if token_id is not None
            ]
            num_ids += len(ids)
            num_low += sum(token_id < _NUM_LOW_IDS for token_id in ids)
    if num_ids >= _MIN_TOP_IDS and 10 * num_low > num_ids:
        return "processed_logprobs"
    return "raw_logprobs"
