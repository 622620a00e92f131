"""Read a result's top logprobs a row at a time.

A library's call holds the interpreter's lock to its end, even in a thread, and one call
for all the rows of a long sample would hold the server.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np


def load(name: str, text: msgspec.Raw) -> Any:
    """The value of a field of a result, or of one of its sequences."""
    if name == "sequences":
        each = msgspec.json.decode(text, type=list[dict[str, msgspec.Raw]])
        return ({key: load(key, raw) for key, raw in one.items()} for one in each)
    if name.startswith("topk_"):
        return msgspec.json.decode(text, type=list[msgspec.Raw] | None)
    return msgspec.json.decode(text)


def padded(rows: Sequence[Any], empty: Sequence[float]) -> np.ndarray:
    """Rows of pairs, as lists or JSON, as an array [row, place, token or logprob]."""
    arrays = [
        np.array(
            (msgspec.json.decode(row) if type(row) is msgspec.Raw else row) or [empty]
        )
        for row in rows
    ]
    table = np.full((len(arrays), max(map(len, arrays), default=1), 2), empty)
    for places, pairs in zip(table, arrays, strict=True):
        places[: len(pairs)] = pairs
    return table
