"""The batches of nonces that the self-check runs. They are called probes.

They are shaped like the network's rounds, and as short as they can be while a step of
theirs is still as large as any of a round's.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from vllm.config.poc import PocConfig
from vllm.poc.agreement import SCORES, VECTORS, Scale
from vllm.poc.chain import NUM_POINTS
from vllm.poc.service.workloads import DecodeWorkload, Scheme, Workload
from vllm.poc.validation import distances
from vllm.utils.math_utils import cdiv

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_PREFILL_LEN, _DECODE_LEN, _K_DIM = 1024, 256, 12
# A step is cut into at least so many nonces, which keeps the plain path's share small.
_NONCES_PER_STEP = 16
_CPU_TOKENS = 128
# A plain step is slow to launch, however few its tokens.
_DECODE_STEPS = 2
FIRST_SAMPLE = 4
"""The nonces of a probe that the plain path repeats at first."""


@dataclass(frozen=True)
class Probe:
    shape: Workload
    count: int

    def workload(self, serial: int) -> Workload:
        """Each serial number has a block hash of its own.

        The decode scheme is fed arbitrary points. Their margins follow the hidden state
        closely, where mined points would hide all but a large change of it.
        """
        workload = replace(self.shape, block_hash=f"self-check-{serial}")
        if not isinstance(workload, DecodeWorkload):
            return workload
        size = self.count + 1, workload.width
        points = np.random.default_rng(serial).integers(NUM_POINTS, size=size)
        claims = {nonce: bytes(row.tolist()) for nonce, row in enumerate(points)}
        return replace(workload, claims=claims)

    def sample(self, size: int) -> list[int]:
        """It has the batch's last nonce, which a fault of large sizes would hit."""
        spread = np.linspace(self.count - 1, 0, min(size, self.count))
        return spread.round().astype(int).tolist()

    def gaps(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        is_prefill = self.shape.scheme is Scheme.PREFILL
        return distances(a, b) / (1 if is_prefill else np.sqrt(self.shape.width))

    def scale(self, threshold: float | None) -> Scale:
        is_prefill = self.shape.scheme is Scheme.PREFILL
        return VECTORS.judged_at(threshold) if is_prefill else SCORES


class Probes:
    def __init__(self, config: "VllmConfig") -> None:
        self._config, self._poc = config, PocConfig.of(config)
        self._num_slots = config.scheduler_config.max_num_seqs
        # A CPU pays for each token, and its small batches take the large ones' code.
        self._is_cpu = config.device_config.device_type == "cpu"

    def _of(self, scheme: Scheme, count: int, seq_len: int) -> Probe:
        model = self._config.model_config
        k_dim = self._poc.k_dim or min(_K_DIM, model.get_hidden_size())
        num_steps = 0 if scheme is Scheme.PREFILL else _DECODE_STEPS
        num_steps = min(num_steps, model.max_model_len - 2)
        seq_len = max(1, min(seq_len, model.max_model_len - 1 - num_steps))
        common = "", "self-check", seq_len, k_dim
        if scheme is Scheme.PREFILL:
            return Probe(Workload(*common), count)
        return Probe(DecodeWorkload(*common, max_tokens=num_steps), count)

    def full(self, scheme: Scheme, num_tokens: int) -> Probe:
        """It fills a step of `num_tokens`, and in the decode scheme every slot too."""
        if scheme is Scheme.PREFILL:
            num_tokens = min(num_tokens, _CPU_TOKENS) if self._is_cpu else num_tokens
            # A step leaves slots for the other pipeline stages.
            num_stages = self._config.parallel_config.pipeline_parallel_size
            count = min(_NONCES_PER_STEP, max(1, self._num_slots // num_stages))
            seq_len = min(self._poc.seq_len or _PREFILL_LEN, cdiv(num_tokens, count))
            count = min(max(cdiv(num_tokens, seq_len), FIRST_SAMPLE), self._num_slots)
            return self._of(scheme, count, seq_len)
        if self._is_cpu:
            return self._of(scheme, min(FIRST_SAMPLE, self._num_slots), 2)
        seq_len = min(_DECODE_LEN, num_tokens // self._num_slots)
        return self._of(scheme, self._num_slots, seq_len)

    def in_graphs(self, scheme: Scheme, largest: dict[str, int]) -> list[Probe]:
        """Between them, they replay each kind of CUDA graph that the scheme uses.

        `largest` has the tokens in the largest graph of each kind.
        """
        found = []
        if scheme is Scheme.DECODE and (wave := largest.get("FULL")):
            found.append(self._of(scheme, min(wave, self._num_slots), 2))
        if num_tokens := largest.get("PIECEWISE"):
            count = min(FIRST_SAMPLE, self._num_slots, num_tokens)
            found.append(self._of(scheme, count, num_tokens // count))
        return found

    def one_pass(self) -> Probe:
        """For comparing the two ways to validate the decode scheme."""
        count, seq_len = (2, 2) if self._is_cpu else (8, _DECODE_LEN)
        return self._of(Scheme.DECODE, min(count, self._num_slots), seq_len)
