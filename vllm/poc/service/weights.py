"""Ask `Access` whether PoC may use the served weights, and raise PoC's errors if not.

No weight switch (see `vllm.perturb`) begins while a round or job exists, so the weights
that either starts on stay until it ends.
"""

from http import HTTPStatus
from typing import TYPE_CHECKING

from vllm.exceptions import GracefulHTTPError
from vllm.fork.access import Access, State, Use
from vllm.poc.service.errors import ComputeError, PocError

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM


class ServedWeights:
    def __init__(self, engine: "AsyncLLM") -> None:
        self.access = Access.of(engine)

    def require_checkpoint(self, work: str) -> None:
        try:
            self.access.check(Use.PROOF)
        except GracefulHTTPError as error:
            if error.http_status != HTTPStatus.CONFLICT:
                raise ComputeError(error.message) from None
            cause = f"{work} needs the checkpoint's weights, and {error.message}"
            raise PocError(HTTPStatus.CONFLICT, cause) from None

    async def settle(self) -> dict[str, str]:
        """Wait out a weight switch. Returns the fields that mark perturbed results."""
        try:
            await self.access.admit(Use.JOB)
        except GracefulHTTPError as error:
            raise ComputeError(error.message) from None
        version = self.access.states.get(State.PERTURBED)
        return {} if version is None else {"weight_version": version}
