"""The columns of the integer tables that the host hands to a step's kernels."""

from enum import IntEnum


class Seed(IntEnum):
    """int64, a row for each request slot, written once as a nonce arrives."""

    BASE = 0
    TOKEN = 1
    PICK = 2
    REST = 3
    """From here on: the rotation's seeds or, in the decode scheme, each gate's."""


class Fed(IntEnum):
    """int32, a row for each token of a step, padding included."""

    SLOT = 0
    """-1 in the padding."""
    STEP = 1
    """In the decode scheme, 0 throughout the prompt. Otherwise -1."""
    POSITION = 2


class Scored(IntEnum):
    """int32, a row for each token whose state the decode scheme scores."""

    ROW = 0
    SLOT = 1
    STEP = 2
    CLAIMED = 3
    """The prover's point, or -1 for a miner's step."""


KEEP_LOGITS = -1
"""In place of a route's hash: the gate keeps its own logits for this token."""
