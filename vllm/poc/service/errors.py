"""How a PoC call fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from vllm.fork.bodies import BodyError


class PocError(Exception):
    """Becomes a reply of `{"detail": detail}` with `status`."""

    reason: str | None = None
    """A word beside `detail`, for a caller that must tell this error from others."""

    def __init__(self, status: HTTPStatus, detail: Any) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail


class ComputeError(PocError):
    """This server failed to compute, which must never count against the prover."""

    def __init__(self, cause: str) -> None:
        super().__init__(HTTPStatus.SERVICE_UNAVAILABLE, cause)


class RoundRunningError(PocError):
    reason = "round_running"


class NotFiniteError(ComputeError):
    reason = "not_finite"


@contextmanager
def refusing() -> Iterator[None]:
    """Give a refused body the shape of PoC's errors."""
    try:
        yield
    except BodyError as error:
        raise PocError(error.http_status, error.message) from None
