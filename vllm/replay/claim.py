"""Read the answer that an executor claims.

The executor writes every byte of it, so a claim is refused only if it cannot be run at
all. A 400 whose `param` is "enforced_tokens" convicts the executor, and any other 400
passes it.
"""

import re
from http import HTTPStatus
from typing import Any, Literal

from vllm.exceptions import VLLMValidationError

Mode = Literal["raw_logprobs", "processed_logprobs"]

_DECIMAL = re.compile(r"[0-9]{1,18}")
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
        return value if 0 <= value < 10**18 else None
    return int(value) if isinstance(value, str) and _DECIMAL.fullmatch(value) else None


def _entries(enforced_tokens: Any) -> Any:
    return enforced_tokens.get("tokens") if isinstance(enforced_tokens, dict) else None


def token_ids(enforced_tokens: Any) -> list[int]:
    entries = _entries(enforced_tokens)
    if not isinstance(entries, list):
        raise BadClaim('enforced_tokens must be {"tokens": [{"token": "id"}, ...]}')
    ids = []
    for index, entry in enumerate(entries):
        token_id = _token_id(entry.get("token")) if isinstance(entry, dict) else None
        if token_id is None:
            raise BadClaim(
                f"enforced_tokens.tokens[{index}].token must be a decimal token id"
            )
        ids.append(token_id)
    return ids


def check_vocabulary(ids: list[int], vocab_size: int) -> None:
    for index, token_id in enumerate(ids):
        if token_id >= vocab_size:
            raise BadClaim(
                f"Enforced token {index} has the id {token_id}, "
                f"outside the vocabulary of {vocab_size}"
            )


def guess_mode(enforced_tokens: Any) -> Mode:
    """The executor's mode. Top tokens are only a hint, so bad ones are skipped."""
    entries = _entries(enforced_tokens)
    ids = [
        token_id
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and isinstance(entry.get("top_tokens"), list)
        for token_id in map(_token_id, entry["top_tokens"])
        if token_id is not None
    ]
    num_low = sum(token_id < _NUM_LOW_IDS for token_id in ids)
    if len(ids) >= _MIN_TOP_IDS and 10 * num_low > len(ids):
        return "processed_logprobs"
    return "raw_logprobs"
