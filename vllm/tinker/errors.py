"""How sampling fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from vllm.fork.bodies import BodyError


class SampleError(Exception):
    """A failure, with the HTTP status that stands for it."""

    def __init__(self, status: int, message: str) -> None:
        # Both are arguments, so that the error survives pickling between workers.
        super().__init__(int(status), message)
        self.status = int(status)
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} (HTTP {self.status})"


class AbortedError(SampleError):
    """The engine dropped a sample that it had begun."""

    def __init__(
        self,
        status: int = HTTPStatus.SERVICE_UNAVAILABLE,
        message: str = "the server aborted the sample",
    ) -> None:
        super().__init__(status, message)


class NaNError(SampleError):
    """Found in a stock server's reply. Ours fails the call itself."""

    def __init__(
        self,
        status: int = HTTPStatus.INTERNAL_SERVER_ERROR,
        message: str = "The model gave NaN in place of scores",
    ) -> None:
        super().__init__(status, message)


class BrokenWeightsError(SampleError):
    """The server has no whole set of weights, and waiting will not mend that."""


@contextmanager
def refusing() -> Iterator[None]:
    """Raise a refused body as a `SampleError`."""
    try:
        yield
    except BodyError as error:
        raise SampleError(error.http_status, error.message) from None
