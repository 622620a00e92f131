"""Run upstream's sampler over many rows of one request, on either runner.

It can do that for speculative decoding, where a request's first row follows its
committed tokens and each later row also follows the inputs of the rows before. A run of
an answer is the same, once the request's state is wound back to where the run begins.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from vllm.replay.engine.noise import on_device
from vllm.v1.outputs import LogprobsTensors


class RowSampler:
    """The sampler's steps for the rows of `token_ids`, which are forced."""

    def __init__(
        self,
        sampler: Any,
        slot: int,
        token_ids: torch.Tensor,
        first_index: int,
        first_position: int,
    ) -> None:
        self._sampler, self._states = sampler, sampler.sampling_states
        self._is_cpu_runner = isinstance(self._states.min_p, torch.Tensor)
        self._first_index, self._first_position = first_index, first_position
        self.slot, self._host_slots = slot, np.array([slot])
        self.token_ids = token_ids
        self.slots = torch.full_like(token_ids, slot)
        self._row_numbers = torch.arange(len(token_ids), device=token_ids.device)
        self.positions = self._row_numbers + first_position

    @contextmanager
    def _wound_back(self) -> Iterator[None]:
        requests, length = self._sampler.req_states, self._first_position + 1
        counts = self._sampler.penalties_state.output_bin_counts
        if counts is not None and self._sampler.penalties_state.use_penalty[self.slot]:
            history = on_device(requests.all_token_ids)[self.slot]
            earlier = history[length - self._first_index : length]
            counts[self.slot].zero_().index_add_(0, earlier, torch.ones_like(earlier))
        thinking = self._sampler.thinking_budget_state
        if thinking.enabled:
            # A scan that has gone past the request's end makes upstream scan again.
            torch.as_tensor(thinking.cached_scan_pos)[self.slot].fill_(length + 1)
        total_len = on_device(requests.total_len)[self.slot]
        whole_len = total_len.clone()
        total_len.fill_(length)
        yield
        total_len.copy_(whole_len)

    @contextmanager
    def _without_min_p(self) -> Iterator[None]:
        values = self._states.min_p_np if self._is_cpu_runner else self._states.min_p.np
        min_p, values[self.slot] = values[self.slot], 0
        yield
        values[self.slot] = min_p

    def weigh(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply every step up to the temperature. `logits` is left as it is."""
        with self._wound_back(), self._without_min_p():
            return self._sampler.apply_sampling_params(
                logits,
                self.slots,
                self.slots[:1],
                self._host_slots,
                self.positions,
                self.token_ids.roll(1).int(),  # The first row's input is never read.
                self._row_numbers.int(),
                np.array([self._first_position + len(self.token_ids)], np.int32),
                skip_top_k_top_p=True,
            )

    def truncate(self, weighed: torch.Tensor) -> torch.Tensor:
        """Apply min-p, top-k and top-p, perhaps in place."""
        self._states.apply_min_p(weighed, self.slots, self._host_slots)
        return self._states.apply_top_k_top_p(weighed, self.slots, self._host_slots)

    def logprobs(self, logits: torch.Tensor, num_logprobs: int) -> LogprobsTensors:
        named = self._sampler.logprob_token_ids_state
        common = {
            "num_logprobs": logits.shape[1] if num_logprobs < 0 else num_logprobs,
            "sampled_token_ids": self.token_ids,
            "expanded_idx_mapping": self.slots,
            "max_per_req_token_ids": named.max_num_token_ids(self._host_slots),
        }
        if self._is_cpu_runner:
            from vllm.v1.worker.cpu import logprob as on_cpu

            return on_cpu.compute_topk_scores(
                logits,
                num_per_req_token_ids=named.num_token_ids,
                per_req_token_ids=named.token_ids,
                **common,
            )
        from vllm.v1.worker.gpu.sample import logprob as on_gpu

        return on_gpu.compute_topk_scores(
            logits, logprob_token_ids_state=named, **common
        )

    @property
    def temperature(self) -> torch.Tensor:
        return on_device(self._states.temperature)[self.slot : self.slot + 1]
