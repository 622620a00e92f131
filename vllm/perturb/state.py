"""What the served weights are: the checkpoint, the lists stored into it, and a list."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field, model_validator

from vllm.fork.bodies import known_fields

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MAX_SIGMA = 1000
MAX_TERMS = 4096

# A seed and a signed sigma, as workers take them.
Step = tuple[int, float]


class Term(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    seed: Annotated[int, Field(ge=0, lt=2**64, strict=True)]
    sigma: Annotated[float, Field(ge=0, le=MAX_SIGMA, allow_inf_nan=False, strict=True)]
    negate: bool = False

    @model_validator(mode="before")
    @classmethod
    def _one_unknown_key(cls, data: Any) -> Any:
        return known_fields(cls, data) if isinstance(data, dict) else data


Terms = Annotated[list[Term], Field(max_length=MAX_TERMS, fail_fast=True)]


def steps_of(terms: Sequence[Term]) -> list[Step]:
    return [(t.seed, -t.sigma if t.negate else t.sigma) for t in terms if t.sigma]


class Settings(BaseModel):
    """The part of `PerturbConfig` that decides what a seed means."""

    model_config = ConfigDict(from_attributes=True, extra="forbid")

    noise: Literal["counter", "randopt"]
    include: list[str]
    exclude: list[str]
    scales: bool
    visual: bool


class Recipe(BaseModel):
    """All that `vllm perturb export` needs to make a server's weights again."""

    dtype: str
    tensor_parallel_size: int
    settings: Settings
    stored: list[Terms]
    terms: Terms

    @classmethod
    def of(
        cls,
        config: "VllmConfig",
        stored: Sequence[Sequence[Term]],
        terms: Sequence[Term],
    ) -> "Recipe":
        return cls(
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            tensor_parallel_size=config.parallel_config.tensor_parallel_size,
            settings=Settings.model_validate(config.perturb_config),
            stored=[list(earlier) for earlier in stored],
            terms=list(terms),
        )


@dataclass(frozen=True)
class State:
    settings: Settings
    terms: tuple[Term, ...] = ()
    stored: tuple[tuple[Term, ...], ...] = ()
    base_digest: str = ""

    @property
    def digest(self) -> str:
        """Names the weights. It is empty for the checkpoint's own."""
        if not (steps := steps_of(self.terms)):
            return self.base_digest
        text = orjson.dumps([self.settings.model_dump(), self.base_digest, steps])
        return hashlib.sha256(text).hexdigest()[:16]

    def with_terms(self, terms: Sequence[Term]) -> "State":
        return replace(self, terms=tuple(terms))

    def as_base(self) -> "State":
        stored = (*self.stored, self.terms) if steps_of(self.terms) else self.stored
        return State(self.settings, (), stored, self.digest)
