"""Give the samplers of both runners the network's noise for seeded requests.

The methods stand in for upstream's functions, and take their arguments. A batch with a
seeded request draws all its rows this way, as the others have random seeds already.
"""

from typing import Any

import numpy as np
import torch

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.replay.kernels import check
from vllm.replay.kernels.twins import Requests

logger = init_logger(__name__)


def on_device(field: Any) -> torch.Tensor:
    """The tensor of a sampler's field, which the GPU runner wraps and the CPU's not."""
    return field if isinstance(field, torch.Tensor) else field.gpu


class NetworkNoise:
    def __init__(self, config: VllmConfig, sampler: Any) -> None:
        self._sampler = sampler
        self._width = config.num_speculative_tokens + 1
        self.kernels = check.right_kernels(config, sampler.req_states.device)
        """Audits use these too, also on a server that samples with stock's noise."""
        self._samples = config.features.sampling_noise == "philox"
        # Drafts are checked for a whole batch at once, which would lose its watermark.
        if self._samples and config.watermark_config is not None:
            logger.warning_once("A watermark replaces the noise, so audits will fail.")
            self._samples = False
        if self._samples:
            self._warm_up(config)

    def _warm_up(self, config: VllmConfig) -> None:
        """Upstream's warm-up has no seeded request, so Triton would compile later."""
        device = self._sampler.req_states.device
        first_rows = torch.arange(2, dtype=torch.int32, device=device)
        row = first_rows[:1].long()
        shape = 1, config.model_config.get_vocab_size()
        for dtype in {torch.float32, config.model_config.head_dtype}:
            drawn = self._draw(torch.zeros(shape, dtype=dtype, device=device), row, row)
        if self._width > 1:
            self.kernels.accept(drawn, row.int(), first_rows, self._width)

    def _draw(
        self, logits: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        states, prompts = self._sampler.sampling_states, self._sampler.req_states
        fields = states.seeds, states.temperature, prompts.prompt_len
        requests = Requests(*map(on_device, fields))
        return self.kernels.draw(logits, slots, positions, requests)

    def applies(self, slots: np.ndarray) -> bool:
        return self._samples and self._sampler.sampling_states.any_explicit_seed(slots)

    def gumbel_sample(
        self,
        logits: torch.Tensor,
        slots: torch.Tensor,
        temperatures: torch.Tensor,
        seeds: torch.Tensor,
        positions: torch.Tensor,
        **stock_options: Any,
    ) -> torch.Tensor:
        return self._draw(logits, slots, positions)

    def rejection_sample(
        self,
        logits: torch.Tensor,
        draft_logits: Any,
        inputs: torch.Tensor,
        first_rows: torch.Tensor,
        positions: torch.Tensor,
        request_slots: torch.Tensor,
        slots: torch.Tensor,
        *stock_arguments: Any,
        **stock_options: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Accept a draft only if the noise picks it, so drafts change no token."""
        drawn = self._draw(logits, slots, positions)
        return self.kernels.accept(drawn, inputs, first_rows, self._width)
