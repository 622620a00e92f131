"""Members' noise, as a layer's experts add it after each of their two products.

Experts keep it where they would keep a LoRA context. Upstream then turns off every path
that fuses a product with its neighbour, those of later releases too. This module is
outside `vllm.perturb` because the experts name it even when that is off.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch


# With slots, upstream cannot set a field that we would never read: the warm-up fails.
@dataclass(slots=True)
class ExpertsNoise:
    up: Callable[..., None] | None
    down: Callable[..., None] | None
    """Each adds the noise of one weight, and is None if members do not move that."""
    tokens: torch.Tensor
    """The member of each of this replica's tokens."""

    # Upstream sets these at each step, so it chose their names.
    local_token_lora_mapping: torch.Tensor | None = None
    """Under data parallelism, the `tokens` of every replica."""
    original_hidden_states: torch.Tensor | None = None
    """The layer's input, before it was quantised."""

    aux_stream: None = None
    """The noise is added in place, on the products' own stream."""

    def _members(self) -> torch.Tensor:
        gathered = self.local_token_lora_mapping
        return self.tokens if gathered is None else gathered

    def add_up(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        chosen: torch.Tensor,
        expert_map: torch.Tensor | None,
    ) -> torch.Tensor:
        """Returns the `chosen` experts as this rank numbers them, for `add_down`."""
        experts = chosen if expert_map is None else expert_map[chosen]
        if self.up is not None:
            self.up(y, x, self._members(), experts)
        return experts

    def add_down(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        experts: torch.Tensor,
        gates: torch.Tensor,
    ) -> None:
        if self.down is not None:
            self.down(y, x, self._members(), experts, gates)
