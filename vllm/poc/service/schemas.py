"""Request bodies and their limits."""

from collections import Counter
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationInfo,
    model_validator,
)
from typing_extensions import NotRequired, TypedDict  # noqa: UP035

from vllm.config.poc import MAX_DECODE_STEPS, MAX_K_DIM, MAX_SEQ_LEN
from vllm.fork import bodies
from vllm.logger import init_logger
from vllm.poc.chain import NUM_POINTS
from vllm.poc.service import stray_keys
from vllm.poc.service.errors import refusing
from vllm.poc.validation import StatTest

logger = init_logger(__name__)

MAX_NONCES = 100_000
MAX_POINTS = 2**23
MAX_NONCE = 2**31 - 1  # The network stores nonces as int32.
MAX_TEXT_LENGTH = 512
MAX_URL_LENGTH = 2048

_DECODING_JOB_FIELDS = ("per_nonce_reflection", "enforced_k_steps")
_POINT_OF_TEXT = {str(point): point for point in range(NUM_POINTS)}

Text = Annotated[str, Field(min_length=1, max_length=MAX_TEXT_LENGTH)]
Index = Annotated[int, Field(strict=True, ge=0, le=MAX_NONCE)]
Int32 = Annotated[int, Field(strict=True, ge=-MAX_NONCE - 1, le=MAX_NONCE)]
Count = Annotated[int, Field(strict=True, ge=1, le=MAX_NONCE)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False)]


class Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = bodies.known_fields(cls, data).items()
        return {k: v for k, v in given if v is not None or k not in cls.model_fields}

    @classmethod
    def reader(cls) -> bodies.JsonBody[Self]:
        keys = ReceivedArtifact.__annotations__
        return bodies.JsonBody(cls, any_media_type=True, repeated_keys=keys)

    @classmethod
    def parse(cls, raw: bytes | bytearray) -> Self:
        with refusing():
            return cls.reader().parse(raw)


class Params(Body):
    model_config = ConfigDict(extra="forbid")

    model: Text
    seq_len: Annotated[int, Field(strict=True, ge=1, le=MAX_SEQ_LEN)]
    k_dim: Annotated[int, Field(strict=True, ge=1, le=MAX_K_DIM)] = 12
    decode: StrictBool = False
    scheme: Literal["prefill", "decode"] = "prefill"
    max_tokens: Annotated[int, Field(strict=True, ge=0, le=MAX_DECODE_STEPS)] = 0

    @property
    def decodes(self) -> bool:
        return self.decode or self.scheme == "decode"

    def shape(self) -> dict[str, Any]:
        """The settings of its scheme, without the model."""
        decoding = {"decode": True, "max_tokens": self.max_tokens}
        sizes = {"seq_len": self.seq_len, "k_dim": self.k_dim}
        return sizes | (decoding if self.decodes else {})


class WorkRequest(Body):
    block_hash: Text
    block_height: Annotated[int, Field(strict=True, ge=0, lt=2**63)]
    public_key: Text
    node_id: Index
    node_count: Count
    params: Params
    batch_size: Annotated[int, Field(strict=True, ge=0)] | None = None
    url: Annotated[str, Field(max_length=MAX_URL_LENGTH)] = ""
    poc_stronger_rng: StrictBool = False
    per_nonce_reflection: StrictBool = False
    enforced_k_steps: Annotated[
        dict[int, Any], Field(max_length=MAX_NONCES, fail_fast=True)
    ] = {}
    debug: Any = None

    @classmethod
    def _parts(cls) -> dict[str, Collection[str]]:
        return {"params": Params.model_fields}

    # It runs before the inherited validator, which drops the unknown keys.
    @model_validator(mode="before")
    @classmethod
    def _no_key_is_lost(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict):
            flaw = next(stray_keys.find(data, cls.model_fields, cls._parts()), None)
            if flaw and info.context and info.context["lax"]:
                logger.warning("A PoC request's key is ignored: %s", flaw)
            elif flaw:
                raise ValueError(flaw)
        return data

    @model_validator(mode="after")
    def _decoding_fields_need_decoding(self) -> Self:
        for name in _DECODING_JOB_FIELDS:
            if getattr(self, name) and not self.params.decodes:
                raise ValueError(f"{name} needs the decode scheme")
        return self

    def identifiers(self) -> dict[str, Any]:
        """What every callback starts with."""
        return self.model_dump(
            include={"block_hash", "block_height", "public_key", "node_id"}
        )


class RoundRequest(WorkRequest):
    group_id: Index = 0
    n_groups: Count = 1

    def nonces(self) -> range:
        """This node's share; no other node or group of the round mines any of them."""
        first = self.node_id + self.group_id * self.node_count
        return range(first, MAX_NONCE + 1, self.n_groups * self.node_count)

    @model_validator(mode="after")
    def _has_own_nonces(self) -> Self:
        if self.group_id >= self.n_groups:
            raise ValueError("group_id must be below n_groups")
        if not self.nonces():
            raise ValueError(f"node_id + group_id * node_count exceeds {MAX_NONCE}")
        return self

    @model_validator(mode="after")
    def _has_no_job_fields(self) -> Self:
        for name in _DECODING_JOB_FIELDS:
            if getattr(self, name):
                raise ValueError(f"{name} is for /generate, not for a round")
        return self


class ReceivedArtifact(TypedDict):
    nonce: Int32
    # Any value is accepted: a malformed vector is the prover's mismatch, not the
    # caller's error.
    vector_b64: NotRequired[Any]
    k_points_steps: NotRequired[Any]


class Validation(Body):
    artifacts: Annotated[
        list[ReceivedArtifact], Field(max_length=MAX_NONCES, fail_fast=True)
    ]


class StatTestBody(Body):
    dist_threshold: Annotated[Real, Field(ge=0)] = StatTest.dist_threshold
    p_mismatch: Annotated[Real, Field(ge=0, le=1)] = StatTest.p_mismatch
    fraud_threshold: Annotated[Real, Field(ge=0, le=1)] = StatTest.fraud_threshold


def _as_numbers(points: Any) -> Any:
    """A point that came as "3" must not count against the prover."""
    if not isinstance(points, list) or not any(type(p) is str for p in points):
        return points
    return [_POINT_OF_TEXT.get(p, p) if type(p) is str else p for p in points]


class GenerateRequest(WorkRequest):
    nonces: Annotated[
        list[Int32], Field(min_length=1, max_length=MAX_NONCES, fail_fast=True)
    ]
    wait: StrictBool = False
    validation: Validation | None = None
    stat_test: StatTestBody = StatTestBody()

    @classmethod
    def _parts(cls) -> dict[str, Collection[str]]:
        return super()._parts() | {
            "validation": Validation.model_fields,
            "stat_test": StatTestBody.model_fields,
        }

    @model_validator(mode="after")
    def _nonces_agree(self) -> Self:
        if len(set(self.nonces)) < len(self.nonces):
            [(nonce, _)] = Counter(self.nonces).most_common(1)
            raise ValueError(f"nonces lists {nonce} more than once")
        if self.validation is not None:
            received = [artifact["nonce"] for artifact in self.validation.artifacts]
            if sorted(received) != sorted(self.nonces):
                raise ValueError("validation.artifacts must hold each of nonces once")
        # We mine no negative nonce, but validate them, or a prover could escape our
        # vote by sending one.
        elif min(self.nonces) < 0:
            raise ValueError("nonces may be negative only in a validation")
        return self

    @model_validator(mode="after")
    def _has_points(self, info: ValidationInfo) -> Self:
        """Put the points to validate in `validation.artifacts`, wherever they came."""
        if not self.params.decodes:
            return self
        if len(self.nonces) * (self.params.max_tokens + 1) > MAX_POINTS:
            raise ValueError(f"nonces * (max_tokens + 1) exceeds {MAX_POINTS}")
        enforced = self.enforced_k_steps
        if enforced and self.validation is None:
            raise ValueError("enforced_k_steps needs validation")
        if enforced and (others := enforced.keys() - self.nonces):
            raise ValueError(f"enforced_k_steps has {min(others)}, which nonces lacks")
        is_lax = info.context and info.context["lax"]
        for artifact in self.validation.artifacts if self.validation else ():
            points = enforced.get(artifact["nonce"], artifact.get("k_points_steps"))
            if points is None:
                raise ValueError(
                    f"the artifact of nonce {artifact['nonce']} has no k_points_steps, "
                    "which the decode scheme needs"
                )
            artifact["k_points_steps"] = _as_numbers(points) if is_lax else points
        return self
