"""A result as JSON, and as the protobuf message that the SDK reads.

The message has only unsigned integers and byte strings, which are little-endian arrays
or other messages. That is too little to need a schema compiler.
"""

from typing import Any

import msgspec
import numpy as np
import orjson

from vllm.tinker import tables
from vllm.tinker.schemas import Json

MEDIA_TYPE = "application/x-protobuf"

_STOP_REASONS = {"stop": 0, "length": 1}
_FLOAT32 = 1
# The token and logprob that the SDK reads as an empty place in a top-k row.
_EMPTY = [0, -99999.0]


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _message(*fields: int | bytes) -> bytes:
    return b"".join(_field(number, value) for number, value in enumerate(fields, 1))


def _ints(values: Any) -> bytes:
    return np.asarray(values, "<i4").tobytes()


def _floats(values: Any) -> bytes:
    """None becomes NaN, which the SDK turns back into None."""
    return np.asarray(values, "<f4").tobytes()


def _sequence(sequence: Json) -> bytes:
    reason = _STOP_REASONS[sequence["stop_reason"]]
    top = [_top(sequence["topk_logprobs"])] if "topk_logprobs" in sequence else []
    return _message(
        reason, _ints(sequence["tokens"]), _floats(sequence["logprobs"]), *top
    )


def _top(rows: list[Any]) -> bytes:
    table = tables.padded(rows, _EMPTY)
    k = table.shape[1]
    return _message(_ints(table[..., 0]), _floats(table[..., 1]), k, len(rows))


def _matrix(matrix: Json) -> bytes:
    values = _floats(matrix["data"])
    if "sparse_crow_indices" in matrix:
        indices = (matrix[f"sparse_{name}_indices"] for name in ("crow", "col"))
        parts = (np.asarray(each, "<i8").tobytes() for each in indices)
        content = _field(2, _message(values, *parts))
    else:
        content = _field(1, values)
    shape = (_field(4, size) for size in matrix["shape"])
    return b"".join([content, _field(3, _FLOAT32), *shape])


def encode(result: Json) -> bytes:
    fields = [_field(1, _sequence(sequence)) for sequence in result["sequences"]]
    if result["prompt_logprobs"] is not None:
        fields.append(_field(2, _floats(result["prompt_logprobs"])))
    if result["topk_prompt_logprobs"] is not None:
        fields.append(_field(3, _top(result["topk_prompt_logprobs"])))
    if "target_prompt_logprobs" in result:
        fields.append(_field(5, _matrix(result["target_prompt_logprobs"])))
    return b"".join(fields)


# A library's call holds the interpreter's lock to its end, even in a thread, so these
# two make a call for each sequence.


def to_json(result: Json) -> bytes:
    sequences = [orjson.Fragment(orjson.dumps(each)) for each in result["sequences"]]
    return orjson.dumps(result | {"sequences": sequences})


def from_json(text: bytes) -> bytes:
    """The protobuf message of what `to_json` gave."""
    fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    return encode({name: tables.load(name, value) for name, value in fields.items()})
