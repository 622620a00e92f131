"""Read what the ranks answer to `perturb_rpc`."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from typing import Any

from vllm.config.perturb import PerturbConfig
from vllm.exceptions import GracefulHTTPError
from vllm.logger import init_logger

logger = init_logger(__name__)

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
        return cls(touched, skipped, same_as, computed, size)
