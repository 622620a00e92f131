"""Terms and recipes, as users write and keep them."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_serializer,
    model_validator,
)

from vllm.config.perturb import MAX_RANK
from vllm.fork.bodies import known_fields

MAX_SIGMA = 1000
MAX_TERMS = 4096
MAX_COMMIT_TERMS = 32_768
MAX_SAFE_INTEGER = 2**53
"""JavaScript and jq keep numbers as doubles, and so round those above this."""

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


def _from_digits(seed: Any) -> Any:
    is_digits = isinstance(seed, str) and seed.isascii() and seed.isdigit()
    return int(seed) if is_digits and len(seed) <= 20 else seed


class Term(Closed):
    seed: Annotated[
        int, Field(ge=0, lt=2**64, strict=True), BeforeValidator(_from_digits)
    ]
    sigma: Annotated[float, Field(ge=0, le=MAX_SIGMA, allow_inf_nan=False, strict=True)]
    negate: bool = False
    rank: Annotated[int, Field(ge=1, le=MAX_RANK, strict=True)] | None = None

    @property
    def signed_sigma(self) -> float:
        return -self.sigma if self.negate else self.sigma


Terms = Annotated[list[Term], Field(max_length=MAX_TERMS, fail_fast=True)]
CommitTerms = Annotated[list[Term], Field(max_length=MAX_COMMIT_TERMS, fail_fast=True)]


def steps_of(terms: Sequence[Term]) -> list[Step]:
    return [
        (t.seed, t.signed_sigma, t.rank) if t.rank else (t.seed, t.signed_sigma)
        for t in terms
        if t.sigma
    ]


def _form(value: Any) -> str:
    if isinstance(value, list):
        return "list"
    return "text" if isinstance(value, str) else "commit"


_Text = Annotated[str, Tag("text")]


class Commit(Closed):
    commit: Annotated[
        Annotated[CommitTerms, Tag("list")] | _Text,
        Discriminator(
            _form,
            custom_error_type="terms",
            custom_error_message="Input should be a list of terms, or their base64",
        ),
    ]
    """Text is the base64 of `history.encode`."""


Stored = Annotated[
    Annotated[Terms, Tag("list")] | _Text | Annotated[Commit, Tag("commit")],
    Discriminator(_form),
]
"""What was added to the base. A list that stands bare was rounded to nearest."""


class Settings(Closed):
    """The part of `PerturbConfig` that decides what a seed means."""

    model_config = ConfigDict(from_attributes=True)

    noise: Literal["counter", "randopt"]
    include: list[str]
    exclude: list[str]
    scales: bool
    visual: bool


class Checkpoint(Closed):
    name: str
    """For people. A checkpoint may be moved or renamed."""
    fingerprint: str


class Recipe(Closed):
    """All that is needed to make a server's weights again from its checkpoint."""

    model_config = ConfigDict(frozen=False)

    dtype: str
    tensor_parallel_size: int
    settings: Settings
    checkpoint: Checkpoint | None = None
    """Older recipes lack it, and fit any checkpoint."""
    weight_version: str | None = None
    """What the rest must come to. Older recipes lack it."""
    origin: str = ""
    """Names the weights that `stored` was added to, if an update by other means made
    them. Otherwise they are the checkpoint's."""
    commits: CommitKind = "float32"
    stored: Annotated[list[Stored], Field(fail_fast=True)]
    terms: Terms

    @model_serializer(mode="wrap")
    def _large_seeds_as_text(self, dump: Callable[["Recipe"], Any]) -> Any:
        data = dump(self)
        for entry in (*data.get("stored", ()), data.get("terms", "")):
            terms = entry["commit"] if isinstance(entry, dict) else entry
            for term in () if isinstance(terms, str) else terms:
                if term["seed"] > MAX_SAFE_INTEGER:
                    term["seed"] = str(term["seed"])
        return data

    def other_checkpoint(self, ours: Checkpoint) -> str | None:
        """The complaint, if this recipe is not for that checkpoint."""
        if self.checkpoint is None or self.checkpoint.fingerprint == ours.fingerprint:
            return None
        return (
            f"the recipe is for the checkpoint {self.checkpoint.name!r:.200} "
            f"(fingerprint {self.checkpoint.fingerprint!r:.40}), and {ours.name!r} "
            f"(fingerprint {ours.fingerprint!r}) is another"
        )

    def flags(self, has_commits: bool) -> dict[str, Any]:
        """The flags on which its weights depend."""
        flags = {f"--perturb-{key}": value for key, value in self.settings}
        if self.settings.noise == "randopt":
            flags["--tensor-parallel-size"] = self.tensor_parallel_size
        if has_commits:
            flags["--perturb-commits"] = self.commits
        return flags | {"--dtype": self.dtype}
