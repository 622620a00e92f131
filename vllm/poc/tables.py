"""The columns of the integer tables that the host hands to a step's kernels."""

from enum import IntEnum


class Seed(IntEnum):
    """The int64 table of seeds: a row per request slot, written as a nonce arrives."""

    BASE = 0
    TOKEN = 1
    PICK = 2
    REST = 3
    """From this column on: the rotation's seeds, or the decode scheme's MoE gates'."""


class Fed(IntEnum):
    """The int32 table of tokens fed to the model: a row for each, padding included."""

    SLOT = 0
    """The token's request slot, or -1 for padding."""
    STEP = 1
    """The decode scheme's step, which is 0 throughout the prompt. It is -1 for padding
    and in the prefill scheme.
    """
    POSITION = 2


class Scored(IntEnum):
    """The int32 table of tokens whose hidden states the decode scheme scores."""

    ROW = 0
    SLOT = 1
    STEP = 2
    CLAIMED = 3
    """The prover's point, or -1 for a miner's step."""


KEEP_LOGITS = -1
"""In place of a routing hash, this tells an MoE gate to keep its logits for a token."""
