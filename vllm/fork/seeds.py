"""Which seeds are valid, and those of the children of `n > 1`."""

_INT64 = range(-(2**63), 2**63)
_UINT32 = range(2**32)
_UNSEEDED = -1


def valid_seeds(strict: bool) -> range:
    return _UINT32 if strict else _INT64


def child_seed(seed: int, index: int, strict: bool) -> int:
    """Stock vLLM's `seed + index`, wrapped to stay valid and unlike any sibling's."""
    valid = valid_seeds(strict)
    child = valid.start + (seed + index - valid.start) % (valid.stop - valid.start)
    return valid.start if child == _UNSEEDED else child
