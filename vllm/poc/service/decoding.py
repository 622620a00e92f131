"""Whether this server can run the decode scheme.

The scheme's mathematics is in `vllm.poc.chain`. Nothing here concerns chat's decoding.
"""

from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.poc.chain import SPHERE_DIM
from vllm.poc.service.errors import PocError
from vllm.poc.service.schemas import Params

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = init_logger(__name__)


class Decoding:
    def __init__(self, config: "VllmConfig") -> None:
        self._config = config
        self.obstacle = "the workers have not been asked for their gates"
        self.stage_gates: list[int] = []
        """The number of seeded MoE gates in each pipeline stage."""

    def learn(self, surveys: list[dict[str, Any]]) -> None:
        """Take in each rank's `PocWorker.survey`."""
        by_stage = {survey["stage"]: survey["num_gates"] for survey in surveys}
        self.stage_gates = [count for _, count in sorted(by_stage.items())]
        model = self._config.model_config
        obstacles = [survey["obstacle"] for survey in surveys]
        if model.get_hidden_size() < SPHERE_DIM:
            obstacles.append(f"the hidden size is below {SPHERE_DIM}")
        if model.is_moe and not any(self.stage_gates):
            obstacles.append("the model has experts, but no gate is found")
        if self._config.cache_config.kv_sharing_fast_prefill:
            obstacles.append("--kv-sharing-fast-prefill skips positions that it scores")
        self.obstacle = next(filter(None, obstacles), "")
        if self.obstacle:
            logger.warning("PoC's decode scheme is refused: %s", self.obstacle)

    def check(self, params: Params) -> None:
        if self.obstacle:
            raise PocError(
                HTTPStatus.BAD_REQUEST,
                f"params: this server cannot run the decode scheme: {self.obstacle}",
            )
        limit = self._config.model_config.max_model_len
        if params.seq_len + params.max_tokens >= limit:
            raise PocError(
                HTTPStatus.BAD_REQUEST,
                f"params: seq_len + max_tokens must be below max_model_len, {limit}",
            )
