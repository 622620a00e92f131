"""What the engine core asks the workers to score in one step of a one-pass replay."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Masks:
    """A grammar's masks, a bit for each token. Rows with the same mask share it."""

    distinct: np.ndarray
    index_of_row: np.ndarray


@dataclass(frozen=True)
class TokenRun:
    """A run of an answer's tokens. The row of a token is the position before it."""

    token_ids: list[int]
    first_index: int
    """How many tokens of the answer come before the run."""
    first_position: int
    offset: int
    """Where the first row is among the request's inputs in this step."""
    masks: Masks | None
    is_processed: bool
    num_logprobs: int
    audit_seed: int | None
