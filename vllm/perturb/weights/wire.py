"""Pieces of weights as bytes, on their way from a running server to an export."""

from collections.abc import Iterable

import msgspec
import torch

from vllm.perturb.kernels.blocks import DTYPES
from vllm.perturb.weights.pieces import Piece

MAX_ELEMENTS = 1 << 26
"""In the tensors of one request, unless it is for a single one."""

_DTYPES = {str(dtype): dtype for dtype in DTYPES}


def encode(pieces: Iterable[tuple[Piece, torch.Tensor]]) -> bytes:
    return msgspec.msgpack.encode(
        [
            (piece, str(values.dtype), values.flatten().view(torch.uint8).numpy().data)
            for piece, values in pieces
        ]
    )


def decode(encoded: bytes) -> list[tuple[Piece, torch.Tensor]]:
    found = msgspec.msgpack.decode(encoded, type=list[tuple[Piece, str, bytearray]])
    return [
        (
            piece,
            torch.frombuffer(raw, dtype=_DTYPES[dtype]).view(
                [dim.size for dim in piece.dims]
            ),
        )
        for piece, dtype, raw in found
    ]
