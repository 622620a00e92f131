"""Request bodies and their limits. A field that we would not act on is refused."""

from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import quote

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)

from vllm.fork.bodies import JsonBody
from vllm.tinker.errors import refusing

MAX_SAMPLES = 1024
MAX_CHUNKS = 16_384
MAX_STOPS = 4096
MAX_NAME_LENGTH = 1024

_VISIBLE = "".join(map(chr, range(0x21, 0x7F)))


def _stops(value: Any) -> list[Any]:
    stops = list(value) if isinstance(value, list | tuple) else [value]
    if not all(type(stop) in (str, int) for stop in stops):
        raise ValueError("must be strings or token ids")
    return stops


def _int_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


Count = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
Stops = Annotated[
    list[str | Count],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(_stops),
]


class Body(BaseModel):
    # Features that we lack, whose fields the SDK sends even when they are off.
    lacking: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _only_supported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        pairs = (
            (name, value)
            for name, value in data.items()
            if value is not None and (name not in cls.lacking or value)
        )
        # Any more than this are refused, so they need not all be copied.
        given = dict(islice(pairs, len(cls.model_fields) + 100))
        cls._refuse_unsupported(given)
        return given

    @classmethod
    def _refuse_unsupported(cls, given: dict[str, Any]) -> None:
        if unknown := given.keys() - cls.model_fields:
            names = ", ".join(sorted(map(str, unknown)))
            raise ValueError(f"not supported: {names:.200}")

    @classmethod
    def reader(cls) -> JsonBody[Self]:
        return JsonBody(cls)

    @classmethod
    def parse(cls, data: Any) -> Self:
        with refusing():
            return cls.reader().validate(data)


class Chunk(Body):
    type: Literal["encoded_text"] = "encoded_text"
    tokens: Annotated[list[Count], Field(fail_fast=True)]

    @classmethod
    def _refuse_unsupported(cls, given: dict[str, Any]) -> None:
        if (kind := given.get("type", "encoded_text")) != "encoded_text":
            raise ValueError(f"not supported: chunks of type {kind!r:.100}")
        super()._refuse_unsupported(given)


class Prompt(Body):
    chunks: Annotated[list[Chunk], Field(max_length=MAX_CHUNKS, fail_fast=True)]

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.num_tokens:
            raise ValueError("has no tokens")
        return self

    @property
    def num_tokens(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)

    def joined(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.tokens]


class Params(Body):
    temperature: Annotated[Real, Field(ge=0)] = 1.0
    top_k: Annotated[StrictInt, Field(ge=-1, lt=2**31)] = -1
    top_p: Annotated[Real, Field(gt=0, le=1)] = 1.0
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: Annotated[Count, Field(ge=1)] | None = None
    stop: Stops | None = None
    stop_strings: Stops = []
    stop_tokens: Stops = []


class SampleRequest(Body):
    lacking = ("topk_sample_logprobs", "prompt_alt_tokens_k", "record_stability_info")

    type: Literal["sample"] = "sample"
    prompt: Prompt
    num_samples: Annotated[StrictInt, Field(ge=1, le=MAX_SAMPLES)] = 1
    sampling_params: Params = Params()
    session_id: Annotated[Name, BeforeValidator(_int_as_text)] | None = None
    model: Name | None = None
    prompt_logprobs: StrictBool = False
    include_prompt_logprobs: StrictBool = False
    topk_prompt_logprobs: Count = 0

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs or self.include_prompt_logprobs

    @property
    def headers(self) -> dict[str, str]:
        if self.session_id is None:
            return {}
        return {"X-Session-ID": quote(self.session_id, safe=_VISIBLE)}
