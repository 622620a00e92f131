"""Tell checkpoints apart by what they hold, wherever they lie and however they are cut.

Only a sample of each tensor is read, since hashing a large model takes many minutes.
Saved recipes hold these digests, so they may never change.
"""

import hashlib
from collections.abc import Mapping

import orjson
import torch

_RUNS = 4
_RUN_BYTES = 1024


def sample_digest(tensor: torch.Tensor) -> str:
    """Of a tensor's shape and dtype, and of a few evenly spaced runs of its bytes."""
    raw = tensor.reshape(-1).view(torch.uint8)
    if len(raw) > _RUNS * _RUN_BYTES:
        step = (len(raw) - _RUN_BYTES) // (_RUNS - 1)
        raw = raw.as_strided((_RUNS, _RUN_BYTES), (step, 1))
    layout = f"{tensor.dtype} {list(tensor.shape)}".encode()
    return hashlib.sha256(layout + raw.cpu().numpy().tobytes()).hexdigest()[:16]


def fingerprint(samples: Mapping[str, str]) -> str:
    """Of a whole checkpoint, from each of its tensors' `sample_digest`."""
    return hashlib.sha256(orjson.dumps(sorted(samples.items()))).hexdigest()[:16]
