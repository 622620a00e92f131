"""Keep the contexts of /v1/responses from decoding an answer's logprobs at once.

A plain context would copy every position. A Harmony model's, such as gpt-oss's, takes a
position as it parses that token, and files the positions by message.
"""

from typing import Any

from vllm.fork.logprobs.rows import LogprobRows

Entries = list[tuple[int, Any]]
"""Tokens, each with its position's logprobs."""


class Message(Entries):
    """The entries of a whole message, as against those of a stream's delta."""


def is_accumulated(logprobs: Any) -> bool:
    """Whether a plain context copies these. The handler reads rows where they lie."""
    return logprobs is not None and not isinstance(logprobs, LogprobRows)


def position(logprobs: Any, index: int) -> Any:
    """Of rows it is a view of one row, so taking it decodes nothing."""
    is_lazy = isinstance(logprobs, LogprobRows)
    return logprobs[index : index + 1] if is_lazy else logprobs[index]


def decoded(entries: Entries) -> Entries:
    return [
        (token, row[0] if isinstance(row, LogprobRows) else row)
        for token, row in entries
    ]
