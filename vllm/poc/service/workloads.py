"""What each scheme asks of the engine for a nonce, and what it makes of the answer."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar

import numpy as np

from vllm.poc import artifacts, seeds
from vllm.poc.chain import NUM_POINTS
from vllm.poc.service.schemas import WorkRequest
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.nonce import ChainParams, NonceParams, Way
from vllm.v1.results import NonceResult

PLACEHOLDER_TOKEN = 0


class Scheme(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


def _request(
    request_id: str, nonce: NonceParams, known_points: bytes = b""
) -> EngineCoreRequest:
    prompt = [PLACEHOLDER_TOKEN] * nonce.seq_len + list(known_points)
    return EngineCoreRequest(
        request_id=request_id,
        prompt_token_ids=prompt,
        mm_features=None,
        sampling_params=SamplingParams(
            max_tokens=nonce.num_positions - len(prompt) + 1,
            temperature=0,
            seed=0,  # Without one, it would use up a seed of chat's.
            skip_reading_prefix_cache=True,
        ),
        pooling_params=None,
        arrival_time=time.time(),
        lora_request=None,
        cache_salt=None,
        data_parallel_rank=None,
        poc=nonce,
    )


@dataclass(frozen=True)
class Workload:
    """A challenge of the prefill scheme, with the way that its nonces are run."""

    scheme: ClassVar = Scheme.PREFILL

    block_hash: str
    public_key: str
    seq_len: int
    k_dim: int
    stronger_rng: bool = False
    way: Way = field(default_factory=Way)

    @staticmethod
    def of(body: WorkRequest) -> "Workload":
        params = body.params
        common = body.block_hash, body.public_key, params.seq_len, params.k_dim
        if params.decodes:
            return DecodeWorkload(
                *common,
                max_tokens=params.max_tokens,
                per_nonce_reflection=body.per_nonce_reflection,
            )
        return Workload(*common, body.poc_stronger_rng)

    @property
    def prompt_len(self) -> int:
        return self.seq_len

    @property
    def num_decode_steps(self) -> int:
        return 0

    @property
    def width(self) -> int:
        """The length of a result."""
        return self.k_dim

    def request(
        self, request_id: str, nonce: int, stage_gates: Sequence[int] = ()
    ) -> EngineCoreRequest:
        identity = self.block_hash, self.public_key, nonce
        params = NonceParams(
            block_hash=self.block_hash,
            seq_len=self.seq_len,
            input_seeds=seeds.input_seeds(*identity, self.stronger_rng),
            token_seed=seeds.token_seed(*identity),
            pick_seed=seeds.pick_seed(*identity, self.k_dim),
            rotation_seeds=seeds.rotation_seeds(*identity, self.k_dim),
            way=self.way,
        )
        return _request(request_id, params)

    def row(self, result: NonceResult) -> np.ndarray:
        """A result as numbers, not finite if the model's hidden state was not."""
        return result.values

    def artifact(self, nonce: int, result: np.ndarray) -> artifacts.Artifact:
        return artifacts.encode(nonce, result)


@dataclass(frozen=True, kw_only=True)
class DecodeWorkload(Workload):
    """The decode scheme. A result is a nonce's points or, given `claims`, margins."""

    scheme: ClassVar = Scheme.DECODE

    max_tokens: int
    claims: Mapping[int, bytes] = field(default_factory=dict)
    """A prover's points by nonce, which are fed in place of our own."""
    one_pass: bool = False
    """Put the claimed points in the prompt, as they are known in advance."""
    per_nonce_reflection: bool = False
    """Each nonce has reflections of its own, so no two of them share a step."""

    @property
    def prompt_len(self) -> int:
        return self.seq_len + self.max_tokens - self.num_decode_steps

    @property
    def num_decode_steps(self) -> int:
        return 0 if self.one_pass else self.max_tokens

    @property
    def width(self) -> int:
        return self.max_tokens + 1

    def request(
        self, request_id: str, nonce: int, stage_gates: Sequence[int] = ()
    ) -> EngineCoreRequest:
        identity = self.block_hash, self.public_key, nonce
        claimed = self.claims[nonce] if self.claims else b""
        routes = seeds.route_seeds(self.block_hash, nonce, sum(stage_gates))
        by_stage = np.split(np.array(routes, np.uint32), np.cumsum(stage_gates)[:-1])
        reflected_by = self.block_hash
        if self.per_nonce_reflection:
            reflected_by = seeds.per_nonce_block(self.block_hash, nonce)
        params = NonceParams(
            block_hash=reflected_by,
            seq_len=self.seq_len,
            input_seeds=seeds.input_seeds(*identity, stronger_rng=False),
            token_seed=seeds.token_seed(*identity),
            pick_seed=seeds.first_point_seed(*identity),
            rotation_seeds=[],
            chain=ChainParams(
                self.max_tokens, [part.tobytes() for part in by_stage], claimed
            ),
            way=self.way,
        )
        return _request(request_id, params, claimed[:-1] if self.one_pass else b"")

    def row(self, result: NonceResult) -> np.ndarray:
        if self.claims:
            return result.values[: self.width]
        return np.where(np.array(result.points) < NUM_POINTS, result.points, np.nan)

    def artifact(self, nonce: int, result: np.ndarray) -> artifacts.Artifact:
        return artifacts.encode_points(nonce, result)
