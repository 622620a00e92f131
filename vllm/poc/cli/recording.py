"""Artifacts, and the challenge that they answer."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from vllm.poc import artifacts

DEFAULT_K_DIM = 12
_DIGITS = "0123456789abcdef"
_POINTS = {digit: point for point, digit in enumerate(_DIGITS)}
_BAD_DIGIT, _BAD_POINT = "?", len(_DIGITS)

Dtype = Literal["float32", "bfloat16", "float16", "16-bit", "quantised"]
"""What a server computes in. "16-bit" is either of the two, as the checkpoint says."""

Answers = dict[int, str]
"""By nonce: a vector in base64, or a decode chain with a hex digit for each point."""


@dataclass(frozen=True)
class Challenge:
    """Everything but the nonce that decides an artifact. None is "not stated"."""

    model: str | None = None
    block_hash: str | None = None
    public_key: str | None = None
    seq_len: Annotated[int, Field(ge=1)] | None = None
    k_dim: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    """Set in the decode scheme, and only there."""
    poc_stronger_rng: bool | None = None

    @classmethod
    def of(cls, args: Namespace) -> Self:
        return cls(**{field.name: getattr(args, field.name) for field in fields(cls)})

    @property
    def decode(self) -> bool:
        return self.max_tokens is not None

    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        return ", ".join(f"{name} {value!r}" for name, value in self.stated().items())


def flag(name: str) -> str:
    return "--" + name.removeprefix("poc_").replace("_", "-")


def has_points(artifact: dict[str, Any]) -> bool:
    return bool(artifact.get("k_points") or artifact.get("k_points_steps"))


def answer_of(artifact: dict[str, Any], decode: bool) -> str:
    """An artifact's answer. A malformed one is kept as a mismatch, not an error."""
    if not decode:
        vector = artifact.get("vector_b64")
        return vector if isinstance(vector, str) else ""
    points = artifact.get("k_points_steps") or artifact.get("k_points")
    if isinstance(points, list):
        return "".join(
            _DIGITS[p] if type(p) is int and 0 <= p < len(_DIGITS) else _BAD_DIGIT
            for p in points
        )
    return points.lower() if isinstance(points, str) else ""


def answers_of(received: Iterable[dict[str, Any]], decode: bool) -> Answers:
    return {artifact["nonce"]: answer_of(artifact, decode) for artifact in received}


def as_artifact(nonce: int, answer: str, decode: bool) -> dict[str, Any]:
    """An answer as an artifact, in the form that a server takes."""
    if not decode:
        return {"nonce": nonce, "vector_b64": answer}
    points = [_POINTS.get(digit, _BAD_POINT) for digit in answer]
    return {"nonce": nonce, "vector_b64": "", "k_points_steps": points}


def shifted(chain: str) -> str:
    """The chain with every point changed."""
    return chain.translate(str.maketrans(_DIGITS, _DIGITS[1:] + _DIGITS[0]))


@dataclass(frozen=True)
class Recording:
    name: str
    challenge: Challenge
    answers: Answers
    dist_threshold: float | None = None
    """The file's suggestion. It is only advice: a prover must not choose its test."""
    stated_model: str | None = None
    """The file's name for the model, which `--model` replaces in `challenge`."""
    additional_args: tuple[str, ...] = ()
    """The flags of the server that made it."""
    dtype: Dtype | None = None

    def vectors(self, nonces: Iterable[int]) -> np.ndarray:
        assert self.challenge.k_dim is not None
        return artifacts.decode((self.answers[n] for n in nonces), self.challenge.k_dim)

    def is_whole_chain(self, nonce: int) -> bool:
        chain = self.answers[nonce]
        return len(chain) - 1 == self.challenge.max_tokens and not chain.strip(_DIGITS)
