"""PoC's view of weights that `--enable-perturb` may switch.

No switch begins while the node is busy, so what holds as work starts holds to its end.
"""

from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from vllm.exceptions import GracefulHTTPError
from vllm.poc.service.errors import ComputeError, PocError

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM


class ServedWeights:
    def __init__(self, engine: "AsyncLLM") -> None:
        self._engine = engine

    @property
    def _switcher(self) -> Any:
        return getattr(self._engine, "weight_switcher", None)

    def require_checkpoint(self, work: str) -> None:
        """Other weights would forfeit a round's income, or vote against the honest."""
        if (switcher := self._switcher) is None:
            return
        if switcher.is_switching:
            cause = "they are being switched"
        elif switcher.is_perturbed:
            cause = f"they are perturbed ({switcher.version})"
        else:
            return
        raise PocError(
            HTTPStatus.CONFLICT, f"{work} needs the checkpoint's weights, and {cause}"
        )

    async def settle(self) -> dict[str, str]:
        """Wait out a switch. Returns the fields that mark a result as perturbed."""
        if (switcher := self._switcher) is None:
            return {}
        try:
            await switcher.admit()
        except GracefulHTTPError as error:
            raise ComputeError(error.message) from None
        return {"weight_version": switcher.version} if switcher.is_perturbed else {}
