"""A `Call` that reads the engine's arrays, and writes each block as JSON at once.

Lists of every token and logprob would hold the server while they are made, collected
and freed. An `orjson.Fragment` of several items stands in a list for all of them.
"""

import math
from dataclasses import dataclass
from typing import Any

import orjson

from vllm.fork.logprobs.rows import LogprobRows
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.tinker.results import Call, Choice, Position, Positions
from vllm.tinker.scores import FLOOR


@dataclass(frozen=True)
class _Positions:
    rows: LogprobRows
    least: float
    """A logprob of this or less reads as the floor."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, block: slice) -> list[Position]:
        flat, least = self.rows.flat, self.least
        span = slice(flat.start_indices[block.start], flat.end_indices[block.stop - 1])
        ids = flat.token_ids[span]
        values = [value if value > least else FLOOR for value in flat.logprobs[span]]
        width = len(ids) // (block.stop - block.start)
        return [
            dict(zip(ids[i : i + width], values[i : i + width], strict=True))
            for i in range(0, len(ids), width)
        ]


def _positions(rows: object, least: float) -> Positions:
    if not rows:
        return []
    assert isinstance(rows, LogprobRows)
    return _Positions(rows, least)


def _choice(output: CompletionOutput) -> Choice:
    spans = output.weight_versions
    return Choice(
        output.finish_reason,
        list(output.token_ids),
        _positions(output.logprobs, FLOOR),
        None if spans is None else [vars(span) for span in spans],
    )


def _written(items: list[Any]) -> list[Any]:
    return [orjson.Fragment(orjson.dumps(items)[1:-1])]


def call_of(output: RequestOutput) -> Call:
    return Call(
        [_choice(each) for each in output.outputs],
        _positions(output.prompt_logprobs, -math.inf),
        output.prompt_token_id_logprobs,
        _written,
    )
