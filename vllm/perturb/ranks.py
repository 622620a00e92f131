"""Read what the ranks answer to `perturb_rpc`."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel

from vllm.config.perturb import PerturbConfig
from vllm.logger import init_logger
from vllm.perturb.errors import Failure, Refusal
from vllm.perturb.fingerprint import fingerprint
from vllm.perturb.history import History
from vllm.perturb.state import Recipe

logger = init_logger(__name__)

TENSORS_PATH = "/perturbation/tensors"
"""Where a server gives its `Listing`."""

_NO_LOW_RANK = "the perturbation settings leave no tensor that takes low-rank noise"

_ERRORS = {"refusal": Refusal, "error": Failure}


def results(replies: Iterable[dict[str, Any]]) -> list[Any]:
    found = []
    for reply in replies:
        [(kind, value)] = reply.items()
        if kind in _ERRORS:
            raise _ERRORS[kind](value)
        found.append(value)
    return found


@dataclass(frozen=True)
class Coverage:
    """Which of the checkpoint's tensors get noise on some rank."""

    touched: set[str]
    skipped: set[str]
    same_as: dict[str, str]
    computed: set[str]
    num_elements: int
    low_rank: frozenset[str] = frozenset()
    """Those that get low-rank noise too."""
    fingerprint: str = ""
    is_narrow: bool = False
    """Whether any of them has under 32 bits."""

    @classmethod
    def of(cls, ranks: list[dict[str, Any]], config: PerturbConfig) -> "Coverage":
        names, touched, computed = (
            {name for rank in ranks for name in rank[key]}
            for key in ("names", "touched", "computed")
        )
        for pattern in config.include + config.exclude:
            if not any(fnmatchcase(name, pattern) for name in names | computed):
                raise ValueError(
                    f"The perturbation pattern {pattern!r} matches no tensor; the "
                    f"checkpoint's names are like {max(names)!r}"
                )
        if not touched:
            raise ValueError("The perturbation settings leave no tensor to perturb")
        if left := sorted(computed - touched):
            logger.warning(
                "%d parameters get no noise, as they are not plain copies of "
                "checkpoint tensors: %s",
                len(left),
                ", ".join(left[:8]),
            )
        same_as = ranks[0]["same_as"]
        skipped = {name for name in names if same_as.get(name, name) not in touched}
        size = sum(rank["num_elements"] for rank in ranks)
        low_rank = frozenset(n for rank in ranks for n in rank["low_rank"])
        if config.members and not low_rank:
            raise ValueError(f"Cannot serve members: {_NO_LOW_RANK}")
        samples = {k: v for rank in ranks for k, v in rank["samples"].items()}
        return cls(
            touched,
            skipped,
            same_as,
            computed,
            size,
            low_rank,
            fingerprint(samples),
            any(rank["is_narrow"] for rank in ranks),
        )

    def check_takes(self, history: History, config: PerturbConfig) -> None:
        """Raise unless these weights can take each of its terms."""
        if config.noise == "counter" and self.low_rank:
            return
        if any(term.rank for term in history.terms) or any(
            entry.terms["rank"].any() for entry in history.entries
        ):
            raise Refusal(
                _NO_LOW_RANK
                if config.noise == "counter"
                else "terms with a rank need --perturb-noise counter"
            )

    def count(self, is_low_rank: bool) -> tuple[int, int]:
        """How many tensors such noise touches, and how many it skips."""
        num_touched = len(self.low_rank if is_low_rank else self.touched)
        return num_touched, len(self.skipped) + len(self.touched) - num_touched


class Listing(BaseModel):
    """What an engine holds, at one moment."""

    weight_version: str
    recipe: Recipe
    coverage: Coverage
