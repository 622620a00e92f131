"""Artifacts, which are nonces' results in the form that the network exchanges.

The prefill scheme's is a vector, as base64 of little-endian float16. The decode
scheme's is a list of points.
"""

import base64
from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict

import numpy as np

VECTOR_DTYPE = np.dtype("<f2")


class Artifact(TypedDict):
    nonce: int
    vector_b64: str
    k_points_steps: NotRequired[list[int]]


def encoding(k_dim: int) -> dict[str, Any]:
    return {"dtype": "f16", "k_dim": k_dim, "endian": "le"}


def encode(nonce: int, vector: np.ndarray) -> Artifact:
    raw = vector.astype(VECTOR_DTYPE).tobytes()
    return {"nonce": nonce, "vector_b64": base64.b64encode(raw).decode()}


def encode_points(nonce: int, points: np.ndarray) -> Artifact:
    steps = points.astype(int).tolist()
    return {"nonce": nonce, "vector_b64": "", "k_points_steps": steps}


def decode(texts: Iterable[str], k_dim: int) -> np.ndarray:
    """A float16 row per text: all NaN unless it is base64 of exactly `k_dim` values."""
    unusable = np.full(k_dim, np.nan, VECTOR_DTYPE).tobytes()

    def raw(text: str) -> bytes:
        try:
            data = base64.b64decode(text, validate=True)
        except ValueError:
            return unusable
        return data if len(data) == len(unusable) else unusable

    return np.frombuffer(b"".join(map(raw, texts)), VECTOR_DTYPE).reshape(-1, k_dim)
