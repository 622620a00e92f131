"""Read what the ranks answer to `perturb_rpc`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from typing import Any

from vllm.config.perturb import PerturbConfig
from vllm.exceptions import GracefulHTTPError
from vllm.logger import init_logger
from vllm.perturb.fingerprint import fingerprint
from vllm.perturb.state import Commit, Stored, Term, terms_of

logger = init_logger(__name__)

_NO_LOW_RANK = "the perturbation settings leave no tensor that takes low-rank noise"

_STATUSES = {"refusal": HTTPStatus.CONFLICT, "error": HTTPStatus.INTERNAL_SERVER_ERROR}


def results(replies: Iterable[dict[str, Any]]) -> list[Any]:
    found = []
    for reply in replies:
        [(kind, value)] = reply.items()
        if kind in _STATUSES:
            raise GracefulHTTPError(value, _STATUSES[kind])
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
        low_rank = frozenset(n for rank in ranks for n in rank.get("low_rank", ()))
        if config.members and not low_rank:
            raise ValueError(f"Cannot serve members: {_NO_LOW_RANK}")
        samples = {k: v for rank in ranks for k, v in rank.get("samples", {}).items()}
        return cls(
            touched, skipped, same_as, computed, size, low_rank, fingerprint(samples)
        )

    def check_takes(self, lists: Iterable[Stored], config: PerturbConfig) -> None:
        """Raise unless these weights can take each of these lists."""
        for entry in lists:
            has_rank = any(term.rank for term in terms_of(entry))
            if config.noise == "randopt" and (has_rank or isinstance(entry, Commit)):
                cause = "commits, and terms with a rank, need --perturb-noise counter"
                raise GracefulHTTPError(cause, HTTPStatus.CONFLICT)
            if has_rank and not self.low_rank:
                raise GracefulHTTPError(_NO_LOW_RANK, HTTPStatus.CONFLICT)

    def count(self, terms: Sequence[Term]) -> tuple[int, int]:
        """How many tensors a list with such terms touches, and how many it skips."""
        is_low_rank = terms and all(term.rank for term in terms)
        num_touched = len(self.low_rank if is_low_rank else self.touched)
        return num_touched, len(self.skipped) + len(self.touched) - num_touched
