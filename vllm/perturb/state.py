"""What the served weights are: the checkpoint, what was folded into it, and a list."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any, Literal

import orjson
from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from vllm.config.perturb import MAX_RANK
from vllm.fork.bodies import known_fields

if TYPE_CHECKING:
    from vllm.config import VllmConfig

MAX_SIGMA = 1000
MAX_TERMS = 4096

# A seed and a signed sigma, and a rank if it is low, as workers take them.
Step = tuple[int, float] | tuple[int, float, int]
CommitKind = Literal["float32", "stochastic"]


class Closed(BaseModel):
    """A misspelt key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _one_unknown_key(cls, data: Any) -> Any:
        return known_fields(cls, data) if isinstance(data, dict) else data


class Term(Closed):
    seed: Annotated[int, Field(ge=0, lt=2**64, strict=True)]
    sigma: Annotated[float, Field(ge=0, le=MAX_SIGMA, allow_inf_nan=False, strict=True)]
    negate: bool = False
    rank: Annotated[int, Field(ge=1, le=MAX_RANK, strict=True)] | None = None

    @property
    def signed_sigma(self) -> float:
        return -self.sigma if self.negate else self.sigma


Terms = Annotated[list[Term], Field(max_length=MAX_TERMS, fail_fast=True)]


def steps_of(terms: Sequence[Term]) -> list[Step]:
    return [
        (t.seed, t.signed_sigma, t.rank) if t.rank else (t.seed, t.signed_sigma)
        for t in terms
        if t.sigma
    ]


class Commit(Closed):
    """A list that `/commit` folded into the base. Those of `/store_base` stand bare."""

    commit: Terms


Stored = tuple[Term, ...] | Commit
_StoredInJson = Annotated[
    Annotated[Terms, Tag("list")] | Annotated[Commit, Tag("commit")],
    Discriminator(lambda entry: "list" if isinstance(entry, list) else "commit"),
]


def terms_of(entry: Sequence[Term] | Commit) -> Sequence[Term]:
    return entry.commit if isinstance(entry, Commit) else entry


class Settings(BaseModel):
    """The part of `PerturbConfig` that decides what a seed means."""

    model_config = ConfigDict(from_attributes=True, extra="forbid")

    noise: Literal["counter", "randopt"]
    include: list[str]
    exclude: list[str]
    scales: bool
    visual: bool


class Checkpoint(BaseModel):
    name: str
    """For people. A checkpoint may be moved or renamed."""
    fingerprint: str


class Recipe(BaseModel):
    """All that is needed to make a server's weights again from its checkpoint."""

    dtype: str
    tensor_parallel_size: int
    settings: Settings
    checkpoint: Checkpoint | None = None
    """Older recipes lack it, and fit any checkpoint."""
    commits: CommitKind = "float32"
    stored: Annotated[list[_StoredInJson], Field(fail_fast=True)]
    terms: Terms

    @classmethod
    def of(
        cls,
        config: "VllmConfig",
        stored: Sequence[Sequence[Term] | Commit],
        terms: Sequence[Term],
        fingerprint: str = "",
    ) -> "Recipe":
        assert config.perturb_config is not None
        checkpoint = Checkpoint(name=config.model_config.model, fingerprint=fingerprint)
        return cls(
            dtype=str(config.model_config.dtype).removeprefix("torch."),
            tensor_parallel_size=config.parallel_config.tensor_parallel_size,
            settings=Settings.model_validate(config.perturb_config),
            checkpoint=checkpoint if fingerprint else None,
            commits=config.perturb_config.commits,
            stored=[e if isinstance(e, Commit) else list(e) for e in stored],
            terms=list(terms),
        )

    def other_checkpoint(self, name: str, fingerprint: str) -> str | None:
        """The complaint, if this recipe is not for that checkpoint."""
        if self.checkpoint is None or self.checkpoint.fingerprint == fingerprint:
            return None
        return (
            f"the recipe is for the checkpoint {self.checkpoint.name!r:.200} "
            f"(fingerprint {self.checkpoint.fingerprint!r:.40}), and {name!r} "
            f"(fingerprint {fingerprint!r}) is another"
        )

    def flags(self) -> dict[str, Any]:
        """The flags on which its weights depend."""
        flags = {f"--perturb-{key}": value for key, value in self.settings}
        if self.settings.noise == "randopt":
            flags["--tensor-parallel-size"] = self.tensor_parallel_size
        if any(isinstance(entry, Commit) for entry in self.stored):
            flags["--perturb-commits"] = self.commits
        return flags | {"--dtype": self.dtype}


def _digest(*parts: Any) -> str:
    return hashlib.sha256(orjson.dumps(parts)).hexdigest()[:16]


@dataclass(frozen=True)
class State:
    settings: Settings
    terms: tuple[Term, ...] = ()
    stored: tuple[Stored, ...] = ()
    base_digest: str = ""

    @classmethod
    def of(cls, recipe: Recipe) -> "State":
        base, stored = cls(recipe.settings), list[Stored]()
        for entry in recipe.stored:
            if isinstance(entry, Commit):
                after = base.with_commit(entry.commit, recipe.commits)
            else:
                after = base.with_terms(entry).as_base()
            # The history is kept aside, as copying it for each entry would be slow.
            stored += after.stored
            base = replace(after, stored=())
        return replace(base, terms=tuple(recipe.terms), stored=tuple(stored))

    @property
    def digest(self) -> str:
        """Names the weights. It is empty for the checkpoint's own."""
        if not (steps := steps_of(self.terms)):
            return self.base_digest
        return _digest(self.settings.model_dump(), self.base_digest, steps)

    def with_terms(self, terms: Sequence[Term]) -> "State":
        return replace(self, terms=tuple(terms))

    def as_base(self) -> "State":
        stored = (*self.stored, self.terms) if steps_of(self.terms) else self.stored
        return State(self.settings, (), stored, self.digest)

    def with_commit(self, terms: Sequence[Term], kind: CommitKind) -> "State":
        if not (steps := steps_of(terms)):
            return self
        return replace(
            self,
            stored=(*self.stored, Commit(commit=list(terms))),
            base_digest=_digest(
                self.settings.model_dump(), self.base_digest, steps, kind
            ),
        )


def base_calls(
    held: Sequence[Stored] | None, wanted: Sequence[Stored]
) -> Iterator[tuple[Any, ...]]:
    """What ranks must be asked, to go from one base to another. None is unknown."""
    if held is None or wanted[: len(held)] != held:
        yield ("reload",)
        held = ()
    position = len(held)
    for are_commits, run in groupby(wanted[position:], lambda e: isinstance(e, Commit)):
        lists = [steps_of(terms_of(entry)) for entry in run]
        if are_commits:
            yield "commit", lists, position + 1
        else:
            for steps in lists:
                yield "write", steps
                yield ("store",)
        position += len(lists)
