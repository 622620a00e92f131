"""An answer's logprobs as the network reads them, and its vote on their replay."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter

from vllm.gonka import scoring
from vllm.gonka.models import ChatRules


class _Entry(BaseModel):
    token: Annotated[str, Field(pattern="^[0-9]+$")]
    logprob: Annotated[float, Field(ge=-1e30, le=1e30)]


class Position(_Entry):
    top_logprobs: Annotated[list[_Entry], Field(min_length=1)]

    @property
    def top(self) -> dict[str, float]:
        return {entry.token: entry.logprob for entry in self.top_logprobs}


_POSITIONS = TypeAdapter(Annotated[list[Position], Field(min_length=1)])


def parse(content: Any) -> list[Position]:
    """Of a choice's `logprobs.content`. Raises pydantic's `ValidationError`."""
    return _POSITIONS.validate_python(content)


def claim(answer: list[Position]) -> list[dict[str, Any]]:
    """The `tokens` of a replay's `enforced_tokens`."""
    return [{"token": each.token, "top_tokens": list(each.top)} for each in answer]


def vote(
    rules: ChatRules,
    answer: list[Position],
    replay: list[Position],
    logprobs_mode: str,
    narrow: bool,
) -> scoring.Vote:
    return scoring.vote(
        rules,
        [scoring.distance(a.top, b.top) for a, b in zip(answer, replay, strict=True)],
        sum(each.logprob <= scoring.MASKED for each in replay),
        is_processed=logprobs_mode == "processed_logprobs",
        narrow=narrow,
    )
