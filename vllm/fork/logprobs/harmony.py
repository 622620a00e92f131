"""Keep a Harmony model's context, such as gpt-oss's, from decoding logprobs at once.

It takes a position's logprobs as it parses that token, and files them by message.
"""

from typing import Any

from vllm.fork.logprobs.rows import LogprobRows
from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

Entries = list[tuple[int, Any]]
"""Tokens, each with its position's logprobs."""


class Message(Entries):
    """The entries of a whole message, as against those of a stream's delta."""


class _Messages(dict[int, Entries]):
    def __setitem__(self, key: int, entries: Entries) -> None:
        super().__setitem__(key, Message(entries))


class _Views:
    """A position is a view of one row, so taking it decodes nothing."""

    def __init__(self, rows: LogprobRows) -> None:
        self._rows = rows

    def __getitem__(self, position: int) -> LogprobRows:
        return self._rows[position : position + 1]


def read_lazily(context: Any, params: SamplingParams) -> None:
    """Call it before the first output."""
    if isinstance(context.logprobs_by_message, _Messages):
        return
    context.logprobs_by_message = _Messages()
    # A whole answer is then parsed as it arrives, as a stream is.
    params.output_kind = RequestOutputKind.DELTA
    append = context.append_output

    def append_views(output: RequestOutput) -> None:
        choice: Any = output.outputs[0]
        if choice.logprobs is not None:
            choice.logprobs = _Views(choice.logprobs)
        append(output)

    context.append_output = append_views


def decoded(entries: Entries) -> Entries:
    return [
        (token, row[0] if isinstance(row, LogprobRows) else row)
        for token, row in entries
    ]
