"""The `audit` field of a replay, and the verdict that answers it."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vllm.exceptions import VLLMValidationError
from vllm.gonka import audits
from vllm.gonka.models import chat_rules, key_of
from vllm.sampling_params import SamplingParams

# JSON has no infinity. The network writes a masked logprob as minus this.
_ENDLESS_GAP = 9999.0

_Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def refusal(reason: str) -> VLLMValidationError:
    return VLLMValidationError(f"Cannot audit: {reason}.", parameter="audit")


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    miss_rate: Annotated[float, Field(ge=0, le=1)]
    gap_limit: _Size
    margin_clip: _Size = 1.0


@dataclass
class Audit:
    settings: _Settings
    seed: int | None
    num_claimed: int
    temperature: float = 0.0

    @classmethod
    def asked_by(
        cls, field: Any, architecture: str, seed: int | None, num_claimed: int
    ) -> "Audit":
        if field is not True and not isinstance(field, dict):
            raise refusal("audit must be true, false or an object of thresholds")
        rules = chat_rules(key_of(architecture))
        usual = {"miss_rate": rules.miss_rate, "gap_limit": rules.gap_limit}
        try:
            settings = _Settings(**usual | ({} if field is True else field))
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(map(str, first["loc"]))
            raise refusal(f"audit.{name}: {first['msg']}") from None
        return cls(settings, seed, num_claimed)

    def request_gaps(self, params: SamplingParams) -> None:
        """Have the workers return each token's gap with the logprobs."""
        self.temperature = params.temperature
        if not params.temperature:
            params._audit_seed = 0  # A greedy answer has no noise.
        elif self.seed is None or self.seed == -1 or not -(2**63) <= self.seed < 2**63:
            raise refusal("the replay needs the executor's 64-bit seed")
        else:
            params._audit_seed = self.seed

    def verdict(self, gaps: np.ndarray) -> dict[str, Any]:
        """`gaps` has a value for each token of the replay."""
        # The replay may have added an EOS, which the executor did not claim to sample.
        gaps = np.minimum(gaps[: self.num_claimed].astype(float), _ENDLESS_GAP)
        margins = np.minimum(gaps * (self.temperature or 1), self.settings.margin_clip)
        num_misses, max_gap = int(np.count_nonzero(gaps)), float(gaps.max(initial=0))
        limits = self.settings.miss_rate, self.settings.gap_limit
        num_past_stop = self.num_claimed - len(gaps)
        return {
            "passed": not num_past_stop
            and audits.passes(len(gaps), num_misses, max_gap, *limits),
            "n_tokens": len(gaps),
            "n_past_stop": num_past_stop,
            "n_misses": num_misses,
            "n_misses_allowed": audits.allowance(len(gaps), self.settings.miss_rate),
            "max_gap": max_gap,
            "mean_margin": float(margins.sum() / max(len(margins), 1)),
            **self.settings.model_dump(),
            "gaps": gaps.tolist(),
        }
