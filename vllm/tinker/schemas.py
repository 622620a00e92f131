"""Request bodies and their limits. A field that we would not act on is refused."""

from itertools import islice, pairwise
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

Json = dict[str, Any]

_VISIBLE = "".join(map(chr, range(0x21, 0x7F)))


def _stops(value: Any) -> list[Any]:
    stops = list(value) if isinstance(value, list | tuple) else [value]
    if not all(type(stop) in (str, int) for stop in stops):
        raise ValueError("must be strings or token ids")
    return stops


def _int_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


Count = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Counts = Annotated[list[Count], Field(fail_fast=True)]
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
    tokens: Counts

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


class TokenMatrix(Body):
    """The SDK's `TensorData`, holding token ids."""

    data: Annotated[
        list[Annotated[StrictInt, Field(ge=-1, lt=2**31)]], Field(fail_fast=True)
    ]
    dtype: Literal["int64"] = "int64"
    shape: Annotated[Counts, Field(min_length=2, max_length=2)]
    sparse_crow_indices: Counts | None = None
    sparse_col_indices: Counts | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        num_rows, width = self.shape
        starts, columns = self.sparse_crow_indices, self.sparse_col_indices
        if max(self.data, default=-1) < 0:
            raise ValueError("names no token")
        if starts is None and columns is None:
            if len(self.data) != num_rows * width:
                raise ValueError(f"{len(self.data)} ids do not fill {self.shape}")
        elif not columns or len(columns) != len(self.data) or max(columns) >= width:
            raise ValueError(f"sparse_col_indices needs a column below {width} per id")
        elif (
            not starts
            or (len(starts), starts[0], starts[-1]) != (num_rows + 1, 0, len(columns))
            or any(a > b for a, b in pairwise(starts))
        ):
            raise ValueError(
                f"sparse_crow_indices needs {num_rows + 1} numbers that rise from 0 "
                f"to {len(columns)}"
            )
        return self


class SampleRequest(Body):
    lacking = ("prompt_alt_tokens_k", "record_stability_info")

    type: Literal["sample"] = "sample"
    prompt: Prompt
    num_samples: Annotated[StrictInt, Field(ge=1, le=MAX_SAMPLES)] = 1
    sampling_params: Params = Params()
    session_id: Annotated[Name, BeforeValidator(_int_as_text)] | None = None
    model: Name | None = None
    prompt_logprobs: StrictBool = False
    include_prompt_logprobs: StrictBool = False
    topk_prompt_logprobs: Count = 0
    topk_sample_logprobs: Count = 0
    prompt_logprobs_last_n: Count | None = None
    target_prompt_logprobs: TokenMatrix | None = None
    return_weight_versions: StrictBool = False

    @model_validator(mode="after")
    def _scores_fit_the_prompt(self) -> Self:
        num_rows = self.prompt.num_tokens - 1  # Nothing predicts the first token.
        if (last_n := self.prompt_logprobs_last_n) is not None:
            if not self.wants_prompt_logprobs:
                raise ValueError("prompt_logprobs_last_n needs prompt_logprobs")
            if not 1 <= last_n <= num_rows:
                raise ValueError(
                    f"prompt_logprobs_last_n must be between 1 and {num_rows}, the "
                    "number of prompt tokens after the first"
                )
        if (matrix := self.target_prompt_logprobs) and matrix.shape[0] != num_rows:
            raise ValueError(
                f"target_prompt_logprobs has {matrix.shape[0]} rows, and needs "
                f"{num_rows}: one for each prompt token after the first"
            )
        return self

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs or self.include_prompt_logprobs

    @property
    def headers(self) -> dict[str, str]:
        if self.session_id is None:
            return {}
        return {"X-Session-ID": quote(self.session_id, safe=_VISIBLE)}
