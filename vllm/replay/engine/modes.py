"""Raw or processed logprobs, request by request, for the samplers of both runners."""

import numpy as np
import torch

from vllm.config import ModelConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import NewRequestData


class LogprobsModes:
    """Indexed by a request's slot. One that wants no logprobs has neither mode."""

    def __init__(self, model_config: ModelConfig, max_num_reqs: int) -> None:
        self._default = model_config.logprobs_mode
        self._processed_is_read_later = model_config.return_sampling_mask
        self._raw = np.zeros(max_num_reqs, dtype=bool)
        self._processed = np.zeros(max_num_reqs, dtype=bool)

    def add_request(self, req_idx: int, request: NewRequestData) -> None:
        assert request.sampling_params is not None
        mode = request.logprobs_mode or self._default
        wanted = request.sampling_params.num_logprobs is not None
        self._raw[req_idx] = wanted and mode == "raw_logprobs"
        self._processed[req_idx] = wanted and mode == "processed_logprobs"

    def any_processed(self, idx_mapping_np: np.ndarray) -> bool:
        return bool(self._processed[idx_mapping_np].any())

    def select(
        self,
        raw: torch.Tensor,
        processed: torch.Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
    ) -> torch.Tensor:
        """The logits that each row's logprobs come from. May overwrite `processed`."""
        if processed is raw or not self.any_processed(idx_mapping_np):
            return raw
        if not self._raw[idx_mapping_np].any():
            return processed
        # With drafts, only the device knows which rows are whose.
        is_raw = async_tensor_h2d(self._raw, raw.device)[expanded_idx_mapping]
        if self._processed_is_read_later:
            return torch.where(is_raw[:, None], raw, processed)
        return torch.where(is_raw[:, None], raw, processed, out=processed)
