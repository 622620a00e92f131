"""The few rows of a step that PoC's head will read."""

from typing import NamedTuple

import torch


class Rows(NamedTuple):
    indices: torch.Tensor
    num_tokens: int
    """The rows of the whole step."""
    axis: int = 0
    """Where the model's tensors have their rows."""

    def is_whole(self, x: torch.Tensor) -> bool:
        """A sequence-parallel rank holds only its share of a step."""
        return x.shape[self.axis] == self.num_tokens

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        return x.index_select(self.axis, self.indices)

    def spread(self, x: torch.Tensor) -> torch.Tensor:
        """Put gathered rows back in their places, among zeros."""
        shape = list(x.shape)
        shape[self.axis] = self.num_tokens
        return x.new_zeros(shape).index_copy_(self.axis, self.indices, x)
