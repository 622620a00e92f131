"""What a step yields for a nonce or a replay, besides its sampled token.

A worker puts `StepResults` on the sampler's output. The model runner copies them to the
host with the sampled tokens, so they cost no wait of their own. The feature's scheduler
reads them from `ModelRunnerOutput.results`, and sets `EngineCoreOutput.result` when a
request ends. Upstream's types name this module, so it imports no feature.
"""

from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

Array = TypeVar("Array", torch.Tensor, np.ndarray)


class ReplayScores(NamedTuple, Generic[Array]):
    """A row for each of a replay's positions that one step scored."""

    token_ids: Array
    logprobs: Array
    ranks: Array
    gaps: Array | None


class StepResults(NamedTuple, Generic[Array]):
    """Tensors on a worker's device, and arrays once they have left the worker."""

    nonces: Array | None = None
    """A vector, or the margins so far, for each request in the batch's order."""
    replays: dict[str, ReplayScores[Array]] | None = None

    def to_host(self) -> "StepResults[np.ndarray]":  # type: ignore[misc]
        """Start the copies. The arrays are valid once the current stream has run."""
        return tree_map_only(torch.Tensor, _start_copy, self)


def _start_copy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()


class NonceResult(msgspec.Struct, array_like=True, tag=0):
    points: list[int]
    """What each of the nonce's steps sampled, which is 0 in the prefill scheme."""
    values: np.ndarray
    """Its vector, or each point's margin."""


class ReplayResult(msgspec.Struct, array_like=True, tag=1):
    gaps: np.ndarray


Result = NonceResult | ReplayResult
