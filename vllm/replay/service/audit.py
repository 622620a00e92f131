"""The `audit` field of a replay, and the verdict that answers it."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vllm.exceptions import VLLMValidationError
from vllm.gonka import audits
from vllm.gonka.models import chat_rules, key_of
from vllm.outputs import CompletionOutput

# JSON has no infinity. The network writes a masked logprob as minus this.
_ENDLESS_GAP = 9999.0
# `gap_limit` allows for the worst of thousands of tokens. The end is a single one, and
# a false one drops all that should have followed, so it gets this part of the limit.
_END_DIVISOR = 5

_Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def is_asked(field: Any) -> bool:
    return field is not None and field is not False


def refusal(reason: str) -> VLLMValidationError:
    return VLLMValidationError(f"Cannot audit: {reason}.", parameter="audit")


class _Thresholds(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    miss_rate: Annotated[float, Field(ge=0, le=1)]
    gap_limit: _Size
    margin_clip: _Size = 1.0


def _thresholds(field: Any, architecture: str) -> _Thresholds:
    if field is not True and not isinstance(field, dict):
        raise refusal("audit must be true, false or an object of thresholds")
    rules = chat_rules(key_of(architecture))
    usual = {"miss_rate": rules.miss_rate, "gap_limit": rules.gap_limit}
    try:
        return _Thresholds(**usual | ({} if field is True else field))
    except ValidationError as error:
        first = error.errors()[0]
        name = ".".join(map(str, first["loc"]))
        raise refusal(f"audit.{name}: {first['msg']}") from None


@dataclass(frozen=True)
class Audit:
    thresholds: _Thresholds
    seed: int
    temperature: float
    num_claimed: int
    is_at_limit: bool
    """Whether a limit on its length explains why the answer has no more tokens."""

    @classmethod
    def asked_by(
        cls,
        field: Any,
        architecture: str,
        seed: int | None,
        temperature: float,
        *,
        num_claimed: int,
        is_at_limit: bool,
    ) -> "Audit":
        thresholds = _thresholds(field, architecture)
        if not temperature:
            seed = 0  # A greedy answer has no noise.
        if seed is None or seed == -1 or not -(2**63) <= seed < 2**63:
            raise refusal("the replay needs the executor's 64-bit seed")
        return cls(thresholds, seed, temperature, num_claimed, is_at_limit)

    def _end_gap(self, gaps: np.ndarray, finish_reason: str | None) -> float | None:
        """That of the token that ends the answer, which the replay may have added."""
        if self.is_at_limit or len(gaps) < self.num_claimed:
            return None
        if finish_reason == "stop":
            return float(gaps[-1])
        if finish_reason == "repetition" and len(gaps) == self.num_claimed:
            return None
        return _ENDLESS_GAP  # No token could end it here, as under `ignore_eos`.

    def verdict(self, gaps: np.ndarray, output: CompletionOutput) -> dict[str, Any]:
        """`gaps` has a value for each token that the engine ran."""
        limits = self.thresholds
        # A stop string may have ended the answer before its last row.
        gaps = np.minimum(gaps[: len(output.token_ids)].astype(float), _ENDLESS_GAP)
        end_gap = self._end_gap(gaps, output.finish_reason)
        end_gap_limit = limits.gap_limit / _END_DIVISOR
        gaps = gaps[: self.num_claimed]
        margins = np.minimum(gaps * (self.temperature or 1), limits.margin_clip)
        num_misses, max_gap = int(np.count_nonzero(gaps)), float(gaps.max(initial=0))
        num_past_stop = self.num_claimed - len(gaps)
        is_sampled = audits.passes(
            len(gaps), num_misses, max_gap, limits.miss_rate, limits.gap_limit
        )
        is_ended = not num_past_stop and (end_gap or 0) <= end_gap_limit
        return {
            "passed": is_sampled and is_ended,
            "n_tokens": len(gaps),
            "n_past_stop": num_past_stop,
            "n_misses": num_misses,
            "n_misses_allowed": audits.allowance(len(gaps), limits.miss_rate),
            "max_gap": max_gap,
            "end_gap": end_gap,
            "end_gap_limit": end_gap_limit,
            "mean_margin": float(margins.sum() / max(len(margins), 1)),
            **limits.model_dump(),
            "gaps": gaps.tolist(),
            "text": output.text,
        }
